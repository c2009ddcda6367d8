"""The confidence from which picks can be trusted to reach a target accuracy."""

import math
from typing import Any

import numpy as np

# Thresholds are tried at every 0.0001 and then more finely, since confidences crowd towards 1.
_THRESHOLDS = np.unique([*np.arange(10000) / 1e4, *(1 - np.logspace(-4, -15, 111)).round(15), 1])
_RISK = 0.05
"""The chance that a threshold is given whose true accuracy is under the target."""
_GROWTH = 2
"""Each run of tests starts with this many times the picks of the one before."""


class Thresholds:
    def __init__(self) -> None:
        self._steps = np.zeros((3, len(_THRESHOLDS)))
        """What each threshold adds to the next stricter one's picks, right picks, and sum over
        rows of the square of a row's picks."""

    def add(self, values: np.ndarray, right: np.ndarray, rows: np.ndarray) -> None:
        """For each pick: its confidence, whether it is right, and its row, which comes whole."""
        order = np.lexsort((-values, rows))
        values, right, rows = values[order], right[order], rows[order]
        surer_in_row = np.arange(len(rows)) - np.searchsorted(rows, rows)
        steps = np.searchsorted(_THRESHOLDS, values, "right") - 1
        self._steps += [
            np.bincount(steps, weights, len(_THRESHOLDS))
            for weights in (None, right, 2 * surer_in_row + 1)
        ]

    def coverage(self) -> list[dict[str, Any]]:
        """For each twentieth of the picks, the highest threshold that keeps as many."""
        thresholds, kept, right, _ = self._strict_to_loose()
        places = np.unique(np.searchsorted(20 * kept, np.arange(1, 21) * kept[-1]))
        return [_point(thresholds, kept, right, at) for at in places]

    def automation(self, target: float) -> dict[str, Any]:
        """The loosest threshold whose accuracy is shown to reach `target`, or None."""
        thresholds, kept, right, squares = self._strict_to_loose()
        # A row's questions may all be right or wrong together, so they weigh as one trial. This
        # is Kish's effective sample size; with one pick a row it is the number of picks.
        trials = kept**2 / squares
        found = {"target_accuracy": target, "threshold": None, "rows_needed": None}
        if target == 1:
            return found
        found["rows_needed"] = _trials_needed(target, _RISK)
        if (at := _loosest_proven(trials, trials * right / kept, target)) is None:
            return found
        return found | _point(thresholds, kept, right, at) | {"judged": int(kept[at])}

    def _strict_to_loose(self) -> np.ndarray:
        """Each threshold that keeps more picks than the last, and the three sums at or above it."""
        used = np.flatnonzero(self._steps[0])[::-1]
        return np.vstack([_THRESHOLDS[used], self._steps[:, used].cumsum(1)])


def _point(thresholds: np.ndarray, kept: np.ndarray, right: np.ndarray, at: int) -> dict[str, Any]:
    return {
        "threshold": thresholds[at],
        "coverage": kept[at] / kept[-1],
        "accuracy": right[at] / kept[at],
    }


def _loosest_proven(trials: np.ndarray, right: np.ndarray, target: float) -> int | None:
    """Exact binomial tests from strict to loose, by Wiens's fallback procedure.

    A run of tests stops at its first failure, so it needs no correction for their number. One
    early mistake would end a lone run, so the risk is split among a few that start further on.
    """
    from scipy.special import betainc  # it imports much sooner than scipy.stats

    # The chance of so many right picks, if the accuracy were only the target.
    chances = betainc(right, np.maximum(trials - right, 0) + 1, target)
    starts, risk, proven = _starts(trials, target), 0.0, None
    for at, chance in enumerate(chances.tolist()):
        risk += _RISK * starts.count(at) / max(len(starts), 1)
        risk, proven = (risk, at) if chance < risk else (0.0, proven)
    return proven


def _starts(trials: np.ndarray, target: float) -> list[int]:
    """Where the runs start. That must not depend on which picks are right."""
    most, runs = np.maximum.accumulate(trials), 0
    while _trials_needed(target, _RISK / (runs + 1)) * _GROWTH**runs <= most[-1]:
        runs += 1
    sizes = [_trials_needed(target, _RISK / runs) * _GROWTH**run for run in range(runs)]
    return np.searchsorted(most, sizes).tolist()


def _trials_needed(target: float, risk: float) -> int:
    """The fewest that can show the target to be reached, which they do by all being right."""
    return math.floor(math.log(risk) / math.log(target)) + 1
