"""How picks compare with their gold: by label, and by how confident they were."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefixscore._report.observations import Observation
from prefixscore._table.gold import accuracy_metrics

_MOST_LABELS, _BINS = 4096, 10
# Thresholds are tried at every 0.0001 and then more finely, since confidences crowd towards 1.
_THRESHOLDS = np.unique([*np.arange(10000) / 1e4, *(1 - np.logspace(-4, -15, 111)).round(15), 1])

_Class = tuple[str, str]


class Confusions:
    """Labels are the candidates' texts or, where those differ from row to row, their positions."""

    def __init__(self) -> None:
        self._by_text: Counter[tuple[_Class, _Class]] = Counter()
        self._by_position: Counter[tuple[_Class, _Class]] = Counter()
        self._texts: set[_Class] = set()

    def add(self, judged: Sequence[Observation]) -> None:
        for seen in judged:
            assert seen.gold and seen.picked
            gold, picked = (("", f"candidate {one.position}") for one in (seen.gold, seen.picked))
            self._by_position[gold, picked] += 1
            if len(self._texts) <= _MOST_LABELS:
                gold, picked = ((one.question, one.text) for one in (seen.gold, seen.picked))
                self._by_text[gold, picked] += 1
                self._texts.update((gold, picked))

    def figures(self, shown: int, *, same_candidates: bool) -> dict[str, Any]:
        recur = same_candidates or 2 * len(self._texts) <= self._by_position.total()
        by_text = recur and len(self._texts) <= _MOST_LABELS
        pairs = self._by_text if by_text else self._by_position
        golds, picks = Counter[_Class](), Counter[_Class]()
        for (gold, picked), count in pairs.items():
            golds[gold] += count
            picks[picked] += count
        f1 = {label: 2 * pairs[label, label] / count for label, count in (golds + picks).items()}
        several = len({question for question, _ in f1}) > 1

        def name(label: _Class) -> str:
            return ": ".join(label) if several else label[1]

        wrong = sorted((-count, *pair) for pair, count in pairs.items() if pair[0] != pair[1])
        return {
            "labels_are": "texts" if by_text else "positions",
            "macro_f1": sum(f1.values()) / len(f1),
            "confusions": [
                {"gold": name(gold), "picked": name(picked), "count": -count}
                for count, gold, picked in wrong[:shown]
            ],
            "labels": [
                {"label": name(one), "gold": golds[one], "picked": picks[one], "f1": f1[one]}
                for one in sorted(f1, key=lambda label: (f1[label], label))
            ],
        }


class Confidences:
    def __init__(self) -> None:
        self._bins = np.zeros((3, _BINS))
        """The count, the right ones and the sum of confidences."""
        self._halves = np.zeros((2, 2, len(_THRESHOLDS)), np.int64)
        """For each half, the wrong and the right picks from each threshold up to the next."""

    def add(self, judged: Sequence[Observation], source_rows: np.ndarray) -> None:
        values = np.array([seen.value for seen in judged])
        right = np.array([seen.right for seen in judged], int)
        bins = np.searchsorted(np.linspace(0, 1, _BINS + 1)[1:-1], values)
        self._bins += [np.bincount(bins, weights, _BINS) for weights in (None, right, values)]
        halves = half_of(source_rows[[seen.row for seen in judged]])
        np.add.at(
            self._halves, (halves, right, np.searchsorted(_THRESHOLDS, values, "right") - 1), 1
        )

    @property
    def calibration_error(self) -> float:
        counts, right, confidence = self._bins
        return float(np.abs(right - confidence).sum() / counts.sum())

    def calibration(self) -> list[dict[str, Any]]:
        return [
            {"count": int(count), "confidence": confidence / count, "accuracy": right / count}
            for count, right, confidence in self._bins.T.tolist()
            if count
        ]

    def coverage(self) -> list[dict[str, Any]]:
        """For each twentieth of the picks, the highest threshold that keeps as many."""
        right, kept = _from_each_threshold(self._halves.sum(0))
        places = {np.flatnonzero(20 * kept >= step * kept[0])[-1] for step in range(1, 21)}
        return [
            {
                "threshold": _THRESHOLDS[at],
                "coverage": kept[at] / kept[0],
                "accuracy": right[at] / kept[at],
            }
            for at in sorted(places, reverse=True)
        ]

    def automation(self, target: float) -> dict[str, Any]:
        """The lowest threshold that reaches `target` on one half, and what it does on the other."""
        right, kept = _from_each_threshold(self._halves[0])
        reaching = np.flatnonzero(self._halves[0].any(0) & (right / np.maximum(kept, 1) >= target))
        if not len(reaching) or not self._halves[1].any():
            return {"target_accuracy": target, "threshold": None}
        at, (right, kept) = reaching[0], _from_each_threshold(self._halves[1])
        chosen = {
            "target_accuracy": target,
            "threshold": _THRESHOLDS[at],
            "coverage": kept[at] / kept[0],
        }
        return chosen | accuracy_metrics(int(right[at]), int(kept[at]))


def half_of(source_rows: np.ndarray) -> np.ndarray:
    """0 or 1, by a hash: a sorted or alternating file must not get unlike halves."""
    mixed = source_rows.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64's
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed >> np.uint64(63)).astype(int)


def _from_each_threshold(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The right picks, and all the picks, at or above it."""
    wrong, right = counts[:, ::-1].cumsum(1)[:, ::-1]
    return right, wrong + right
