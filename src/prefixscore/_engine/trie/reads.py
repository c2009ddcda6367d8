"""Where one call's results are gathered, whichever way each of its fans is computed."""

from collections.abc import Sequence

import numpy as np

from prefixscore._engine.trie.fans import BranchScores, Fan, Taps
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, offsets_of, spans


class Reads:
    """A row of values for each token of each branch, as the output head gives it with the `top`
    likeliest tokens. If `top` is None, the rows are hidden states; see `Taps`."""

    def __init__(self, fans: Sequence[Fan], top: int | None, width: int, taps: Taps = ()) -> None:
        self.fans, self.top, self.taps = fans, top, taps
        once = top is None and not taps
        counts = [len(fan.branches if once else fan.branches.values) for fan in fans]
        self._counts = np.array(counts, np.int64)
        self._firsts = offsets_of(self._counts)[:-1]
        self.values = np.zeros((sum(counts), width), np.float32)
        self._done = np.zeros(sum(counts), bool)

    def fill(self, numbers: list[int], values: np.ndarray, done: Flags | bool = True) -> None:
        """Take the rows of the fans with these numbers. A search leaves some of them not `done`."""
        if values.shape[1] != self.values.shape[1]:  # some models project their last state
            self.values = np.zeros((len(self.values), values.shape[1]), np.float32)
        rows = spans(self._firsts[numbers], self._counts[numbers])
        self.values[rows], self._done[rows] = values, done

    def spoiled(self) -> list[int]:
        """The numbers of the fans with a log-probability or a state that is not finite."""
        finite = np.isfinite(self.values if self.top is None else self.values[:, :1]).all(1)
        return np.flatnonzero(~np.logical_and.reduceat(finite, self._firsts)).tolist()

    def scores(self) -> BranchScores:
        lengths = np.concatenate([NO_INDICES, *(fan.branches.lengths for fan in self.fans)])
        log_probs, greedy = self.values[:, 0].astype(np.float64), self.values[:, 1] > 0
        top = np.stack(np.hsplit(self.values[:, 2:], 2), 1, dtype=np.float64)
        return BranchScores(lengths, log_probs, greedy, self._done[np.cumsum(lengths) - 1], top)
