"""Candidates whose tokens are the start of another's, as "order" is of "order status"."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from prefixscore._engine.trie.fans import BranchScores, Fan
from prefixscore._engine.trie.ragged import Ragged, offsets_of, spans

_LEAST_SHARE = 1e-30  # where rounding leaves the shorter one nothing, its total stays finite


def nested_pairs(branches: Ragged) -> list[tuple[int, int]]:
    """Each branch with each of the nearest that extend it. Of equal longer ones, only the first."""
    tokens, places = branches.values.tobytes(), defaultdict(list)
    for index, (start, stop) in enumerate(pairwise((branches.offsets * 4).tolist())):
        places[tokens[start:stop]].append(index)
    pairs: list[tuple[int, int]] = []
    starts: list[bytes] = []
    for path in sorted(places):
        while starts and not path.startswith(starts[-1]):
            starts.pop()
        if starts:
            pairs += [(shorter, places[path][0]) for shorter in places[starts[-1]]]
        starts.append(path)
    return pairs


def separate_totals(fans: Sequence[Fan], found: BranchScores) -> np.ndarray:
    """Each branch's total as an event of its own: its tokens, and then none of its extensions."""
    distinct = {own: nested_pairs(own) for own in {fan.branches for fan in fans}}
    pairs, first = [], 0
    for fan in fans:
        if own := distinct[fan.branches]:
            pairs.append(np.add(own, first))
        first += len(fan.branches)
    if not pairs:
        return found.totals()
    shorter, longer = np.concatenate(pairs).T
    # From the longer one's further tokens alone, since two totals may each be rounded otherwise.
    counts = found.lengths[longer] - found.lengths[shorter]
    further = found.log_probs[spans(found.offsets[longer + 1] - counts, counts)]
    taken = np.exp(np.add.reduceat(further, offsets_of(counts)[:-1]))
    left = 1 - np.bincount(shorter, taken, len(found.lengths))
    return found.totals() + np.log(np.maximum(left, _LEAST_SHARE))
