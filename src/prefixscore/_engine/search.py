"""Exact top-k. A path's total only falls as tokens are added, so a partial total bounds it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from itertools import count

import numpy as np

from prefixscore._engine.run import SharedMode
from prefixscore._engine.trie.fans import Contest, branch_counts
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices, offsets_of
from prefixscore._engine.trie.reads import Reads

_ROOM_FOR_BRANCHES = 3  # stems get a third of what a search may hold

Turn = Callable[[], AbstractContextManager[None]]
"""Gives the caller the model to itself. A search waits for the device between its turns."""


def search(mode: SharedMode, contests: dict[int, Contest], reads: Reads, turn: Turn) -> None:
    """Fill in these numbers of `reads`. A branch is left unfinished once it provably cannot win."""
    for group in _groups(mode, contests):
        together = [contests[number] for number in group]
        reads.fill(group, *_search_together(mode, together, reads.top, turn))


def _groups(mode: SharedMode, contests: dict[int, Contest]) -> Iterator[list[int]]:
    """Contests with like stems: as many as can be held, or else just one."""
    group: list[int] = []
    size = 0
    for number in sorted(contests, key=lambda number: contests[number].fan.stem.tobytes()):
        fan = contests[number].fan
        size += mode.held_for(fan, [contests[last].fan for last in group[-1:]])
        if group and size > mode.most_held // _ROOM_FOR_BRANCHES:
            yield group
            group, size = [], mode.held_for(fan, [])
        group.append(number)
    yield group


def _search_together(
    mode: SharedMode, contests: list[Contest], top: int | None, turn: Turn
) -> tuple[np.ndarray, Flags]:
    """The values of every read, and which of them were computed."""
    fans = [contest.fan for contest in contests]
    forest = scoring_forest(fans, top)
    nodes = np.arange(len(forest))
    with turn():
        run = mode.start(forest)
    firsts, lasts = forest.offsets[:-1], forest.offsets[1:] - 1
    owner = np.repeat(np.arange(len(fans)), branch_counts(fans))
    keep = np.array([contest.keep for contest in contests])
    margin = np.array([contest.margin for contest in contests])
    handicaps = np.concatenate(
        [np.zeros(len(c.fan.branches)) if c.handicaps is None else c.handicaps for c in contests]
    )

    wanted, open_ends = forest.reads[firsts], forest.reads[lasts]
    for round_number in count():
        new = nodes[forest.seen_by(nodes, np.unique(wanted)) & ~run.done]
        if not run.can_pause_after(new):  # finish in one sweep
            new, open_ends = nodes[forest.seen_by(nodes, np.unique(open_ends))], NO_INDICES
        with turn():
            run.compute(new, np.unique(open_ends))
            queued = run.values()
        values, done = queued().numpy(), run.done[forest.reads]
        with np.errstate(invalid="ignore"):
            totals = np.add.reduceat(values[:, 0].astype(np.float64), firsts) - handicaps
        sound = np.isfinite(totals)  # any other total bounds nothing; the engine deals with it
        bar = _nth_best(totals, owner, done[lasts] & sound, keep) - margin
        alive = ~done[lasts] & sound & (totals >= bar[owner])
        if not alive.any():
            break

        # To keep rounds few, later ones take more branches, and a long-lived path longer strides.
        width = keep << min(round_number // 2, 30)
        chosen = alive & (totals >= _nth_best(totals, owner, alive, width, distinct=True)[owner])
        upcoming = firsts + np.add.reduceat(done, firsts, dtype=np.int64)
        stride = np.maximum(mode.least_stride, (upcoming - firsts) // 2)
        open_ends = forest.reads[lasts[alive]]
        wanted = forest.reads[np.minimum(upcoming + stride - 1, lasts)[chosen]]
    with turn():
        run.close()
    return values, done


def _nth_best(
    totals: np.ndarray, owner: Indices, among: Flags, n: Indices, *, distinct: bool = False
) -> np.ndarray:
    """For each contest, the `n`-th highest of the totals `among`, or -inf if it has fewer.

    Unfinished paths that still run through one node have the same total. `distinct` counts it once.
    """
    order = np.flatnonzero(among)[np.lexsort((-totals[among], owner[among]))]
    totals, owner = totals[order], owner[order]
    if distinct:
        fresh = (np.diff(totals, prepend=np.inf) != 0) | (np.diff(owner, prepend=-1) != 0)
        totals, owner = totals[fresh], owner[fresh]
    counts = np.bincount(owner, minlength=len(n))
    places = np.where(n <= counts, offsets_of(counts)[:-1] + n - 1, len(totals))
    return np.append(totals, -np.inf)[places]
