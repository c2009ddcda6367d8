"""Stored vectors as training examples, split by state."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

import pyarrow as pa
import torch
from torch import Tensor

from prefixscore._errors import UsageError
from prefixscore._table.gold import chosen_formats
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


def read_examples(parts: Iterable[pa.Table], task: EncodeTask) -> tuple[list[Example], str | None]:
    """The questions of the rows that did not fail, and a sentence on how levels were read."""
    found, fits = [], Counter[str]()
    for part in parts:
        encoded = part[task.column_prefix + "encoded_questions"]
        draws = part[task.column_prefix + "state_draw"].to_pylist()
        rows = read_rows(part, input_columns(task))
        for row, stored, draw in zip(rows, encoded, draws, strict=True):
            questions = task.labelled_questions(row) if stored.is_valid else []
            for question, one in zip(questions, stored.values or (), strict=True):
                vectors = torch.tensor(one["vectors"].values.to_numpy()).view(
                    len(question.keys), -1
                )
                readings = question.gold_readings()
                fits.update(readings.keys() if question.type == "score" else ())
                found.append((question, vectors, readings, one["zero_shot"].as_py(), draw))

    name, *rivals = chosen_formats(task.gold_format, fits)
    if any(r.get(name) != r.get(rival) for rival in rivals for _, _, r, _, _ in found):
        raise UsageError(
            f"the levels' gold fits both as {name} and as {rivals[0]}, which differ; "
            "choose with --gold-format"
        )
    examples = [
        Example(question, vectors, torch.tensor(readings[name]), zero_shot, draw)
        for question, vectors, readings, zero_shot, draw in found
        if name in readings
    ]
    left_out = len(found) - len(examples)
    note = f"gold is read as {name}" + f"; {left_out:,} questions do not fit that" * bool(left_out)
    return examples, note if fits else None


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
