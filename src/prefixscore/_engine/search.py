"""Exact top-k. A path's total only falls as tokens are added, so a partial total bounds it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from itertools import count

import numpy as np

from prefixscore._engine.run import Sharing
from prefixscore._engine.trie.fans import BranchScores, Contest, Fan, branch_counts, stem_order
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices, offsets_of, spans

_ROOM_FOR_BRANCHES = 3  # stems get a third of what a search may hold

Turn = Callable[[], AbstractContextManager[None]]
"""Gives the caller the model to itself. A search waits for the device between its turns."""


def search(mode: Sharing, contests: Sequence[Contest], top: int, turn: Turn) -> BranchScores:
    """Scores for the contests' branches. One is left unfinished once it provably cannot win."""
    fans = [contest.fan for contest in contests]
    scores, counts = BranchScores.blank(fans, top), branch_counts(fans)
    firsts = offsets_of(counts)
    for group in _groups(mode, fans):
        found = _search_together(mode, [contests[index] for index in group], top, turn)
        scores.fill(spans(firsts[group], counts[group]), found)
    return scores


def _groups(mode: Sharing, fans: Sequence[Fan]) -> Iterator[list[int]]:
    """Fans with like stems: as many as can be held, or else just one."""
    group: list[int] = []
    size = 0
    for index in stem_order(fans):
        size += mode.held_for(fans[index], [fans[last] for last in group[-1:]])
        if group and size > mode.most_held // _ROOM_FOR_BRANCHES:
            yield group
            group, size = [], mode.held_for(fans[index], [])
        group.append(index)
    if group:
        yield group


def _search_together(
    mode: Sharing, contests: Sequence[Contest], top: int, turn: Turn
) -> BranchScores:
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
        scores = run.scores(queued())
        totals = scores.totals() - handicaps
        sound = np.isfinite(totals)  # any other total bounds nothing; the engine deals with it
        bar = _nth_best(totals, owner, scores.finished & sound, keep) - margin
        alive = ~scores.finished & sound & (totals >= bar[owner])
        if not alive.any():
            break

        # To keep rounds few, later ones take more branches, and a long-lived path longer strides.
        width = keep << min(round_number // 2, 30)
        chosen = alive & (totals >= _nth_best(totals, owner, alive, width, distinct=True)[owner])
        upcoming = firsts + np.add.reduceat(run.done[forest.reads], firsts, dtype=np.int64)
        stride = np.maximum(mode.least_stride, (upcoming - firsts) // 2)
        open_ends = forest.reads[lasts[alive]]
        wanted = forest.reads[np.minimum(upcoming + stride - 1, lasts)[chosen]]
    with turn():
        run.close()
    return scores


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
