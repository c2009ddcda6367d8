"""Stored vectors as training examples, split by state."""

from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from prefixscore._errors import UsageError
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore.tasks._decide.fitting.encode import REPORT_SHARE, EncodeTask
from prefixscore.tasks._decide.questions import Question

_STOPPING_SHARE = _CALIBRATION_SHARE = 0.1
_FEWEST_STATES = 10


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled question."""

    question: Question
    vectors: Tensor
    gold: Tensor
    zero_shot: list[float] | None
    draw: float

    @property
    def type(self) -> str:
        return self.question.type


@dataclass(frozen=True)
class Splits:
    """No state is in two of them."""

    training: list[Example]
    stopping: list[Example]
    calibration: list[Example]
    report: list[Example]


def read_examples(parts: Iterable[pa.Table], task: EncodeTask) -> list[Example]:
    """The questions that the settled `task` labels, of the rows that did not fail."""
    examples = []
    for part in parts:
        encoded = part[task.column_prefix + "encoded_questions"]
        draws = part[task.column_prefix + "state_draw"].to_pylist()
        rows = read_rows(part, input_columns(task))
        for row, stored, draw in zip(rows, encoded, draws, strict=True):
            questions = task.labelled_questions(row) if stored.is_valid else []
            for question, one in zip(questions, stored.values or (), strict=True):
                if gold := task.gold_of(question):
                    vectors = torch.tensor(one["vectors"].values.to_numpy()).view(len(gold), -1)
                    zero_shot = one["zero_shot"].as_py()
                    examples.append(Example(question, vectors, torch.tensor(gold), zero_shot, draw))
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
