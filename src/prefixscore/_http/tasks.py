"""The scorer and the tasks as the routes run them. These tasks give Python objects."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from prefixscore._model import Model
from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._decide.answers import DecideRequest, decide_requests
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._rerank.cross_encoder import sigmoid
from prefixscore.tasks._rerank.task import RerankTask
from prefixscore.tasks._score.ranking import ScoreRequest
from prefixscore.tasks._score.results import score_requests
from prefixscore.tasks._score.task import ScoreTask

ANY_QUESTION = {"type": "boolean", "question": "Is the parcel late?"}
_OPTIONS_IN_AN_EXAMPLE = 8


class ServedScorer(Scorer):
    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def context(self) -> int | None:
        return self._model.limits.context

    @property
    def notes(self) -> list[str]:
        return self._model.notes


class ServedScores(ScoreTask):
    def run(self, model: Model, rows: Sequence[ScoreRequest]) -> Any:
        return score_requests(model, rows)


class ServedDecisions(DecideTask):
    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Any:
        return decide_requests(model, rows)

    def examples(self) -> list[dict[str, Any]] | None:
        """Questions that its fitted head knows, or None if it answers any."""
        scope = self._fitted_head.scope if self._fitted_head else None
        return [_example(kind, known) for kind, known in scope.items()] if scope else None


class ServedReranking(RerankTask):
    def _activation(self, model: Model) -> Callable[[np.ndarray], np.ndarray]:
        return sigmoid  # clients expect 0 to 1, even of a checkpoint that gives raw logits


def _example(kind: str, known: Mapping[str, Any]) -> dict[str, Any]:
    text = min(known["questions"] or [ANY_QUESTION["question"]])
    asked, offered = {"type": kind, "question": text}, known["offered"].get(text)
    seen = sorted(offered or known["descriptions"] or ())
    if kind != "boolean":
        listed = seen[:_OPTIONS_IN_AN_EXAMPLE] or ["no", "yes"]
        return asked | {"levels" if kind == "score" else "options": listed}
    if not seen or {"TRUE", "FALSE"} <= set(seen):
        return asked
    return asked | {"criteria": {"false": seen[0], "true": seen[1]}}
