"""The mean difference between two jobs on the same rows, with its 95% interval."""

import math
from typing import Any

import numpy as np

_ROUNDING = 1e-12


class Paired:
    """With one value a row, this is the paired t interval. A row's questions count as a cluster."""

    def __init__(self) -> None:
        self.rows, self._sums, self._products = 0, np.zeros(3), np.zeros((2, 2))
        self.first_higher = self.second_higher = 0

    def add(self, first: np.ndarray, second: np.ndarray, counts: np.ndarray) -> None:
        """For each row: the sum of its values in each job, and how many values those are."""
        self.rows += len(counts)
        self.first_higher += int((first > second).sum())
        self.second_higher += int((second > first).sum())
        self._sums += [first.sum(), second.sum(), counts.sum()]
        terms = np.stack([second - first, counts])
        self._products += terms @ terms.T

    def figures(self, *, are_shares: bool) -> dict[str, Any]:
        first, second, count = self._sums.tolist()
        if not count:
            return {"rows": 0}
        difference, low, high = (second - first) / count, None, None
        if reach := self._reach(difference, count):
            limit = 1 if are_shares else math.inf
            low, high = max(difference - reach, -limit), min(difference + reach, limit)
        # On a few rows that are each right or wrong, the t interval is too sure of itself.
        needs_signs = are_shares or not reach
        is_clear = abs(difference) > reach and (not needs_signs or self._signs_agree(difference))
        return {
            "rows": self.rows,
            "first": first / count,
            "second": second / count,
            "difference": difference,
            "difference_low": low,
            "difference_high": high,
            "higher": ("second" if difference > 0 else "first") if is_clear else None,
        }

    def _reach(self, difference: float, count: float) -> float:
        """Half of the interval, or 0 if all rows differ alike, and so show no spread."""
        from scipy.stats import t

        weights = np.array([1, -difference])
        if (squares := weights @ self._products @ weights) <= _ROUNDING * self._products[0, 0]:
            return 0
        error = math.sqrt(squares * self.rows / (self.rows - 1)) / count
        return float(t.ppf(0.975, self.rows - 1)) * error

    def _signs_agree(self, difference: float) -> bool:
        """The exact sign test, which for one pick a row is McNemar's."""
        from scipy.stats import binomtest

        wins = self.second_higher if difference > 0 else self.first_higher
        unequal = self.first_higher + self.second_higher
        return bool(binomtest(wins, unequal, alternative="greater").pvalue <= 0.025)
