"""The batch task that turns labelled decisions into stored vectors."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RowError, UsageError, check_finite, each
from prefixscore._model import Model
from prefixscore._table.task import Result, Row
from prefixscore.tasks._decide.answers import TOKENS_LIKE_A_STATE
from prefixscore.tasks._decide.questions import Question, State
from prefixscore.tasks._decide.questions_task import QuestionsTask
from prefixscore.tasks._decide.readout.spec import Readout, Readouts, by_question, readout_for
from prefixscore.tasks._decide.readout.vectors import LAYERS, read_fans, readout_fans

FEWEST_STATES = 10
VECTORS = "vectors"


@dataclass(frozen=True)
class Planned:
    readout: Readout
    carrier: str | None
    """The state whose row also encodes the labels' own texts, since the fit has no model."""


class Reading(NamedTuple):
    """A text that the model reads as a state, and the questions that are asked about it."""

    state: State
    questions: list[Question]
    readouts: list[Readout]


@dataclass(frozen=True, slots=True)
class Labelled:
    fans: list[Fan]
    warnings: list[str]

    @property
    def kept(self) -> int:
        """What its vectors take, in tokens."""
        return TOKENS_LIKE_A_STATE * LAYERS["state"] * sum(len(fan.branches) for fan in self.fans)

    @property
    def size(self) -> int:
        return self.kept + sum(fan.size for fan in self.fans)


@dataclass(frozen=True, kw_only=True)
class EncodeTask(QuestionsTask[Labelled]):
    """Adds the vectors that each of a row's questions is fitted on."""

    name = "fit"

    _plan: Sequence[Planned] = field(default=(), repr=False)
    """What is to be fitted. It comes from the whole input."""

    @cached_property
    def readouts(self) -> Readouts:
        return by_question([planned.readout for planned in self._plan])

    @cached_property
    def _carriers(self) -> dict[tuple[str, str | None], str | None]:
        return {(own.readout.type, own.readout.question): own.carrier for own in self._plan}

    def result_fields(self) -> list[pa.Field]:
        return [pa.field(VECTORS, pa.list_(pa.list_(pa.float32())))]

    def identity(self) -> dict[str, Any]:
        """Rows that these cannot label fail. The format changes the head, but not the vectors."""
        plan = hashlib.sha256(json.dumps(list(map(asdict, self._plan))).encode()).hexdigest()
        labelling = {"gold_column": self.gold_column, "gold_labels": self.gold_labels}
        return super().identity() | labelling | {"plan": plan}

    def check(self, model: Model) -> None:
        if flags := self._chat_flags("list_options"):
            raise UsageError(f"{flags[0]} has no effect on a head, which has a prompt of its own")
        super().check(model)

    def readings(self, row: Row) -> list[Reading]:
        """The row's own state, and then the texts of any labels that it carries."""
        state = self.state_of(row)
        found = [(one, readout_for(self.readouts, one)) for one in self.labelled_questions(row)]
        fitted = [(question, readout) for question, readout in found if readout]
        readings = [Reading(state, [q for q, _ in fitted], [readout for _, readout in fitted])]
        for question, readout in fitted:
            if self._carriers[readout.type, readout.question] == state_key(state.text):
                names = (label.replace("_", " ").strip() or label for label in readout.labels)
                readings += [Reading(State(name), [question], [readout]) for name in names]
        return readings

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Labelled | RowError]:
        def labelled(row: Row) -> Labelled:
            questions = self.labelled_questions(row)
            for question in questions:
                question.gold_readings()  # raises if no format fits
            readings = (reading for reading in self.readings(row) if reading.questions)
            rare = [
                f"rare question left out: {question.text!r:.60} is in under {FEWEST_STATES} states"
                for question in questions
                if not readout_for(self.readouts, question)
            ]
            return Labelled([fan for own in readings for fan in readout_fans(model, *own)], rare)

        return each(labelled, rows)

    def run(self, model: Model, rows: Sequence[Labelled]) -> Iterator[Result | RowError]:
        def result(row: Labelled, vectors: list[np.ndarray]) -> Result:
            check_finite(*vectors)
            return {VECTORS: vectors, "warnings": row.warnings}

        return each(result, rows, read_fans(model, (row.fans for row in rows)))

    def cost(self, rows: Sequence[Labelled]) -> int:
        """The stored vectors count too, so that a part stays small enough to hold."""
        return max(super().cost(rows) + sum(row.kept for row in rows), 1)


def state_key(state: str) -> str:
    return hashlib.sha256(state.encode()).hexdigest()[:16]
