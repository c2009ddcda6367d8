"""The scorer and the tasks as the routes run them. These tasks give Python objects."""

from collections.abc import Sequence
from typing import Any

from prefixscore._model import Model
from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._decide.answers import DecideRequest, decide_requests
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._score.ranking import ScoreRequest
from prefixscore.tasks._score.results import score_requests
from prefixscore.tasks._score.task import ScoreTask


class ServedScorer(Scorer):
    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def notes(self) -> list[str]:
        return self._model.notes


class ServedScores(ScoreTask):
    def run(self, model: Model, rows: Sequence[ScoreRequest]) -> Any:
        return score_requests(model, rows)


class ServedDecisions(DecideTask):
    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Any:
        return decide_requests(model, rows)
