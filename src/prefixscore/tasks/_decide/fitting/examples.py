"""Stored vectors as training examples, split by state."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from prefixscore._errors import UsageError
from prefixscore.tasks._decide.fitting.encode import REPORT_SHARE

_STOPPING_SHARE = _CALIBRATION_SHARE = 0.1
_FEWEST_STATES = 10


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled question."""

    type: str
    vectors: Tensor
    gold: Tensor
    zero_shot: list[float] | None
    draw: float


@dataclass(frozen=True)
class Splits:
    """No state is in two of them."""

    training: list[Example]
    stopping: list[Example]
    calibration: list[Example]
    report: list[Example]


def read_examples(parts: Iterable[pa.Table], column_prefix: str) -> list[Example]:
    """The questions of the rows that did not fail."""
    examples = []
    for part in parts:
        rows = part[column_prefix + "encoded_questions"]
        for questions, draw in zip(rows, part[column_prefix + "state_draw"], strict=True):
            for question in questions.values or ():
                gold = torch.tensor(question["gold"].as_py(), dtype=torch.float32)
                vectors = torch.tensor(question["vectors"].values.to_numpy()).view(len(gold), -1)
                kind, zero_shot = question["type"].as_py(), question["zero_shot"].as_py()
                examples.append(Example(kind, vectors, gold, zero_shot, draw.as_py()))
    return examples


def split_by_state(examples: list[Example]) -> Splits:
    draws = sorted({example.draw for example in examples})
    if len(draws) < _FEWEST_STATES:
        raise UsageError(
            f"only {len(draws)} different states are usable; fitting holds some out, so it needs "
            f"at least {_FEWEST_STATES}, and hundreds to fit well"
        )
    # Among few states, chance may put none, or too many, under the report's share.
    reported = min(max(sum(draw < REPORT_SHARE for draw in draws), 1), len(draws) // 2)
    calibrating = reported + round(_CALIBRATION_SHARE * len(draws))
    stopping = calibrating + round(_STOPPING_SHARE * len(draws))

    def between(low: float, high: float) -> list[Example]:
        return [example for example in examples if low <= example.draw < high]

    return Splits(
        training=between(draws[stopping], 1),
        stopping=between(draws[calibrating], draws[stopping]),
        calibration=between(draws[reported], draws[calibrating]),
        report=between(0, draws[reported]),
    )
