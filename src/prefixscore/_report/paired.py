"""The mean difference between two jobs on the same rows, with its 95% interval."""

import math
from statistics import NormalDist

import numpy as np


class Paired:
    """With one value a row, this is the paired t interval. A row's questions count as a cluster."""

    def __init__(self) -> None:
        self.rows, self._sums, self._products = 0, np.zeros(3), np.zeros((2, 2))

    def add(self, first: np.ndarray, second: np.ndarray, counts: np.ndarray) -> None:
        """For each row: the sum of its values in each job, and how many values those are."""
        self.rows += len(counts)
        self._sums += [first.sum(), second.sum(), counts.sum()]
        terms = np.stack([second - first, counts])
        self._products += terms @ terms.T

    def figures(self) -> dict[str, float | None]:
        first, second, count = self._sums.tolist()
        if not count:
            return {"rows": 0}
        difference, low, high = (second - first) / count, None, None
        if self.rows > 1:
            weights = np.array([1, -difference])
            squares = max(weights @ self._products @ weights, 0)
            reach = (
                t_quantile(self.rows - 1) * math.sqrt(squares * self.rows / (self.rows - 1)) / count
            )
            low, high = difference - reach, difference + reach
        means = {"rows": self.rows, "first": first / count, "second": second / count}
        return {**means, "difference": difference, "difference_low": low, "difference_high": high}


def t_quantile(freedom: int) -> float:
    """The 97.5% point of Student's t."""
    if freedom > 1000:
        z = NormalDist().inv_cdf(0.975)
        return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if _within(middle, freedom) < 0.95 else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """The chance that |t| is under sqrt(freedom) x tan(angle), which is a finite series."""
    is_odd = freedom % 2
    term, total = math.cos(angle) ** is_odd, 0.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if is_odd else math.sin(angle) * total
