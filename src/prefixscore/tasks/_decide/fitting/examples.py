"""Stored vectors as training examples."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

import pyarrow as pa

from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore.tasks._decide.fitting.encode import VECTORS, EncodeTask, state_key
from prefixscore.tasks._decide.questions import Question
from prefixscore.tasks._decide.readout.vectors import Vectors, vectors_of


@dataclass(frozen=True, slots=True)
class Example:
    """One labelled question."""

    question: Question
    vectors: Vectors
    gold: list[float]
    state: str
    """A key. Equal states are always held out together."""
    has_images: bool = False


@dataclass
class Examples:
    """One readout's."""

    labelled: list[Example] = field(default_factory=list)
    named: list[Vectors] = field(default_factory=list)
    """The texts of its labels, in their order, unless the row that carried them failed."""

    @property
    def states(self) -> int:
        return len({example.state for example in self.labelled})


def read_examples(
    parts: Iterable[pa.Table], task: EncodeTask
) -> dict[tuple[str, str | None], Examples]:
    """The questions that the settled `task` labels, of the rows that did not fail."""
    found = defaultdict[tuple[str, str | None], Examples](Examples)
    for part in parts:
        rows = read_rows(part, input_columns(task))
        for row, stored in zip(rows, part[task.column_prefix + VECTORS], strict=True):
            if not stored.is_valid:
                continue
            flat = (vector.values.to_numpy() for vector in stored)
            (state, questions, readouts), *names = task.readings(row)
            vectors = vectors_of(flat, questions, readouts)
            for question, readout, own in zip(questions, readouts, vectors, strict=True):
                if gold := task.gold_of(question):
                    example = Example(
                        question, own, gold, state_key(state.text), bool(state.images)
                    )
                    found[readout.type, readout.question].labelled.append(example)
            for _, asked, [readout] in names:
                named = found[readout.type, readout.question].named
                # Equal states all carry the labels, and the first is enough.
                named += vectors_of(flat, asked, [readout])[: len(readout.labels) - len(named)]
    for examples in found.values():  # so that the head does not depend on the rows' order
        examples.labelled.sort(key=lambda example: example.state)
    return found
