"""How well distributions match their gold, from sums that add up across parts."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from prefixscore._labels.gold import accuracy_text

_BINS = 10
_LEAST_PROBABILITY = 1e-12  # keeps one confident miss from making the log loss infinite


def judge(predicted: Sequence[float], gold: Sequence[float]) -> dict[str, Any]:
    """One question's share of the sums that `Quality.of` reads."""
    best = max(range(len(predicted)), key=predicted.__getitem__)
    pairs = list(zip(predicted, gold, strict=True))
    return {
        "judged": 1,
        "right": int(gold[best] == max(gold)),
        "log loss": -sum(g * math.log(max(p, _LEAST_PROBABILITY)) for p, g in pairs),
        "brier": sum((p - g) ** 2 for p, g in pairs),
        f"gap {min(int(predicted[best] * _BINS), _BINS - 1)}": predicted[best] - gold[best],
    }


@dataclass(frozen=True)
class Quality:
    questions: int
    accuracy: float
    log_loss: float
    brier_score: float
    calibration_error: float

    @staticmethod
    def of(sums: Mapping[str, float]) -> "Quality":
        count = int(sums["judged"])
        gaps = sum(abs(sums.get(f"gap {index}", 0)) for index in range(_BINS))
        means = (total / count for total in (sums["right"], sums["log loss"], sums["brier"], gaps))
        return Quality(count, *means)

    def lines(self) -> list[tuple[str, str]]:
        return [
            ("Accuracy", accuracy_text(round(self.accuracy * self.questions), self.questions)),
            ("Log loss", f"{self.log_loss:.3f}"),
            ("Brier score", f"{self.brier_score:.3f}"),
            ("Calibration error", f"{self.calibration_error:.3f}"),
        ]
