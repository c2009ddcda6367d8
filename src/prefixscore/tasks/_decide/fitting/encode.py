"""The batch task that turns labelled decisions into stored vectors."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import Any

import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RowError, check_finite, each
from prefixscore._model import Model
from prefixscore._table.task import Result, Row
from prefixscore.tasks._decide.answers import (
    TOKENS_LIKE_A_STATE,
    DecideRequest,
    candidate_vectors,
    zero_shot_distributions,
)
from prefixscore.tasks._decide.prompts import head_fans
from prefixscore.tasks._decide.questions import parse_state
from prefixscore.tasks._decide.task import QuestionsTask

REPORT_SHARE = 0.1
"""States whose draw is under this are kept for the report, and also answered zero-shot."""

_ENCODED = {
    "type": pa.string(),
    "vectors": pa.list_(pa.float32()),  # candidates x hidden
    "zero_shot": pa.list_(pa.float64()),
}


@dataclass(frozen=True, slots=True)
class Labelled:
    request: DecideRequest
    draw: float

    @property
    def fans(self) -> list[Fan]:
        return self.request.fans

    @property
    def size(self) -> int:
        return self.request.size + sum(prompt.size for prompt in self.request.prompts)


@dataclass(frozen=True, kw_only=True)
class EncodeTask(QuestionsTask[Labelled]):
    """Adds each question's candidate vectors, and the draw that places the state."""

    name = "fit"

    def result_fields(self) -> list[pa.Field]:
        encoded = pa.field("encoded_questions", pa.list_(pa.struct(_ENCODED)))
        return [encoded, pa.field("state_draw", pa.float64())]

    def identity(self) -> dict[str, Any]:
        """Rows that these cannot label fail. The format changes the head, but not the vectors."""
        labelling = {"gold_column": self.gold_column, "gold_labels": self.gold_labels}
        return super().identity() | labelling

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Labelled | RowError]:
        return each(lambda row: self._labelled(model, row), rows)

    def _labelled(self, model: Model, row: Row) -> Labelled:
        state, questions = parse_state(row[self.state_column]), self.labelled_questions(row)
        for question in questions:
            question.gold_readings()  # raises if no format fits
        fans, draw = head_fans(model, state, questions), _draw(state)
        prompts = []
        if draw < REPORT_SHARE and not model.kind.agentjev_weights:
            prompts = self._zero_shot(model, row, state, questions)
        return Labelled(DecideRequest(questions, fans, prompts=prompts), draw)

    def run(self, model: Model, rows: Sequence[Labelled]) -> Iterator[Result | RowError]:
        vectors = iter(candidate_vectors(model, [row.request for row in rows]))
        prompts = [prompt for row in rows for prompt in row.request.prompts]
        zero_shot = iter(zero_shot_distributions(model, prompts))

        def result(row: Labelled) -> Result:
            own = [found.numpy().ravel() for found in islice(vectors, len(row.fans))]
            answered = list(islice(zero_shot, len(row.request.prompts)))
            check_finite(*own, *answered)
            kinds = [question.type for question in row.request.questions]
            encoded = list(zip_longest(kinds, own, answered))
            return {"encoded_questions": encoded, "state_draw": row.draw}

        return each(result, rows)

    def cost(self, rows: Sequence[Labelled]) -> int:
        """The stored vectors count too, so that a part stays small enough to hold."""
        vectors = sum(len(fan.branches) for row in rows for fan in row.fans)
        return super().cost(rows) + TOKENS_LIKE_A_STATE * vectors


def _draw(state: str) -> float:
    """Uniform in [0, 1) and the same wherever a state appears, so it never falls in two splits."""
    return int.from_bytes(hashlib.sha256(state.encode()).digest()[:6]) / 2**48
