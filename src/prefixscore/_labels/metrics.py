"""Accuracy and calibration, from sums that add up across parts."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from prefixscore._labels.counts import RIGHT, WEIGHT, count_label

_Z = 1.959963984540054  # of a 95% interval
_BINS = 10
_BIN_EDGES = np.linspace(0, 1, _BINS + 1)[1:-1].tolist()
"""A confidence on an edge is in the bin below it, as in scikit-learn."""
_LEAST_PROBABILITY = 1e-12  # keeps one confident miss from making the log loss infinite


def judge_pick(
    labels: Sequence[str], picked: int, rights: Sequence[int], question: str = ""
) -> dict[str, Any]:
    sums: dict[str, Any] = {"right": int(picked in rights)}
    for place in rights:
        sums.update(count_label(RIGHT, question, labels, place))
    return sums


def judge(
    question: str, labels: Sequence[str], predicted: Sequence[float], gold: Sequence[float]
) -> dict[str, Any]:
    """One question's share of the sums that a job's metrics are made of."""
    best = predicted.index(max(predicted))
    sums = {
        "judged": 1,
        **judge_pick(labels, best, right_candidates(dict(enumerate(gold))), question),
        "log loss": log_loss_of(predicted, gold),
        "brier": sum((p - g) ** 2 for p, g in zip(predicted, gold, strict=True)),
        "gold squares": sum(weight**2 for weight in gold),
        **gap_of(predicted[best], gold[best]),
    }
    for place, weight in enumerate(gold):
        if weight:
            sums.update(count_label(WEIGHT, question, labels, place, weight))
    return sums


def log_loss_of(predicted: Sequence[float], gold: Sequence[float]) -> float:
    pairs = zip(predicted, gold, strict=True)
    return -sum(g * math.log(max(p, _LEAST_PROBABILITY)) for p, g in pairs if g)


def gap_of(confidence: float, right: float) -> dict[str, float]:
    return {f"gap {bisect_left(_BIN_EDGES, confidence)}": confidence - right}


def calibration_error(sums: Mapping[str, float]) -> float:
    gaps = (sums.get(f"gap {index}", 0) for index in range(_BINS))
    return _calibration_error(gaps, int(sums["judged"]))


def right_candidates(gold: Mapping[int, float]) -> list[int]:
    """Those that share the gold's highest weight."""
    most = max(gold.values(), default=0)
    return [place for place, weight in gold.items() if weight == most]


def interval(right: float, judged: float) -> tuple[float, float]:
    """Wilson's 95% interval. A job's summary has it, and must not need SciPy."""
    middle = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (judged - right) / judged + _Z**2 / 4)
    return max(0, middle - spread) / (judged + _Z**2), min(1, (middle + spread) / (judged + _Z**2))


def accuracy_metrics(right: int, judged: int) -> dict[str, float]:
    if not judged:
        return {}
    low, high = interval(right, judged)
    return {
        "accuracy": right / judged,
        "accuracy_low": low,
        "accuracy_high": high,
        "judged": judged,
    }


def accuracy_text(right: int, judged: int) -> str:
    low, high = interval(right, judged)
    return f"{right / judged:.1%} ({right:,} of {judged:,}; 95% interval {low:.1%} to {high:.1%})"


class Calibration:
    """Accuracy against confidence, bin by bin."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, _BINS))

    def add(self, confidences: np.ndarray, right: np.ndarray) -> None:
        bins = np.searchsorted(_BIN_EDGES, confidences)
        self._sums += [np.bincount(bins, weights, _BINS) for weights in (None, right, confidences)]

    def error(self) -> float:
        counts, right, confidence = self._sums
        return _calibration_error(confidence - right, counts.sum())

    def bins(self) -> list[dict[str, Any]]:
        return [
            {"count": int(count), "confidence": confidence / count, "accuracy": right / count}
            for count, right, confidence in self._sums.T.tolist()
            if count
        ]


def _calibration_error(gaps: Iterable[float], picks: int) -> float:
    """A bin's gap is the sum of its picks' confidences, less the sum of their gold."""
    return float(sum(map(abs, gaps)) / picks)
