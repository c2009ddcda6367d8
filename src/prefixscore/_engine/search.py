"""Exact top-k. A path's total only falls as tokens are added, so a partial total bounds it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.paths import Path, PathScores, common_prefix
from prefixscore._engine.shared import ScoringRun, SharedMode

# A search holds keys and values for every open branch. Both limits are in pass budgets.
_PROMPTS_SEARCHED_TOGETHER = 4
_MOST_HELD = 12


@dataclass(frozen=True)
class Contest:
    """Paths that compete, of which only the `keep` with the highest totals are wanted."""

    paths: Sequence[Path]
    keep: int


def search(mode: SharedMode, contests: Sequence[Contest]) -> list[list[PathScores | None]]:
    """Scores for each contest's paths; None for those that provably are not among the best."""
    results: list[list[PathScores | None]] = [[] for _ in contests]
    for group in _groups(contests, mode.budget * _PROMPTS_SEARCHED_TOGETHER):
        found = iter(_search_together(mode, [contests[index] for index in group]))
        for index in group:
            results[index] = [next(found) for _ in contests[index].paths]
    return results


def _groups(contests: Sequence[Contest], limit: int) -> Iterator[list[int]]:
    """Contests with like prompts, so that each group has about `limit` distinct prompt tokens."""
    prompts = [contest.paths[0].tokens[: contest.paths[0].start] for contest in contests]
    group: list[int] = []
    size = 0
    for index in sorted(range(len(prompts)), key=lambda index: prompts[index].tobytes()):
        if size >= limit:
            yield group
            group, size = [], 0
        shared = common_prefix(prompts[group[-1]], prompts[index]) if group else 0
        size += len(prompts[index]) - shared
        group.append(index)
    if group:
        yield group


def _search_together(mode: SharedMode, contests: Sequence[Contest]) -> list[PathScores | None]:
    run = ScoringRun(mode, [path for contest in contests for path in contest.paths])
    forest, nodes = run.forest, np.arange(len(run.forest))
    firsts, lasts = forest.offsets[:-1], forest.offsets[1:] - 1
    edges = np.cumsum([0, *(len(contest.paths) for contest in contests)]).tolist()
    spans = list(map(slice, edges, edges[1:]))

    wanted, open_ends = forest.reads[firsts], forest.reads[lasts]
    for round_number in count():
        run.compute(nodes[forest.seen_by(nodes, np.unique(wanted))], np.unique(open_ends))
        totals = np.add.reduceat(run.log_probs(), firsts)
        upcoming = firsts + np.add.reduceat(run.done[forest.reads], firsts, dtype=np.int64)
        finished = upcoming > lasts

        # To keep rounds few, later ones take more branches, and a long-lived path longer strides.
        width = 1 << min(round_number // 2, 30)
        stride = np.maximum(1, (upcoming - firsts) // 2)
        alive, chosen = np.zeros_like(finished), np.zeros_like(finished)
        for contest, span in zip(contests, spans, strict=True):
            alive[span] = _could_win(totals[span], finished[span], contest.keep)
            chosen[span] = _leaders(totals[span], alive[span], contest.keep * width)
        if not alive.any():
            break
        open_ends = forest.reads[lasts[alive]]
        wanted = forest.reads[np.minimum(upcoming + stride - 1, lasts)[chosen]]
        if len(run.held_nodes) > mode.budget * _MOST_HELD:
            wanted, open_ends = open_ends, open_ends[:0]  # finish in one sweep, holding nothing

    # A non-finite total bounds nothing, so it is handed on for the caller to deal with.
    reported = finished | ~np.isfinite(totals)
    return [scores if ok else None for scores, ok in zip(run.finish(), reported, strict=True)]


def _could_win(totals: np.ndarray, finished: NDArray[np.bool_], keep: int) -> NDArray[np.bool_]:
    best = np.sort(totals[finished & np.isfinite(totals)])[::-1]
    bar = best[keep - 1] if len(best) >= keep else -np.inf
    return ~finished & np.isfinite(totals) & (totals >= bar)


def _leaders(totals: np.ndarray, alive: NDArray[np.bool_], width: int) -> NDArray[np.bool_]:
    """The paths on the `width` best branches. Paths on one branch have the same total."""
    best = np.unique(totals[alive])[-width:]
    return alive & (totals >= best[0]) if len(best) else alive
