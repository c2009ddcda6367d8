"""Answering encoded decisions, many in one forest."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from prefixscore._engine.paths import Fan
from prefixscore._errors import NOT_FINITE, RowError
from prefixscore._model import Model
from prefixscore._text.rule import EncodedRow
from prefixscore.tasks._decide.agentjev import hidden_state_engine
from prefixscore.tasks._decide.head_files import HeadFiles
from prefixscore.tasks._decide.questions import Answer, Question
from prefixscore.tasks._decide.scope import outside_scope

if TYPE_CHECKING:
    from torch import Tensor

    from prefixscore.tasks._decide.head import CandidateHead

Distribution = list[float]
TOKENS_LIKE_A_STATE = 32  # what a path's final hidden state takes in memory


@dataclass(frozen=True, slots=True)
class DecideRequest:
    """One state's checked questions, with each question's token paths."""

    questions: list[Question]
    fans: list[Fan]
    head: HeadFiles | None = None
    prompts: Sequence[EncodedRow] = ()
    """Without a head: the same paths, as one row for each question."""

    @property
    def size(self) -> int:
        return sum(fan.size + TOKENS_LIKE_A_STATE * len(fan.branches) for fan in self.fans)

    @property
    def warnings(self) -> list[str]:
        if self.head and self.head.scope:
            return list(outside_scope(self.head.scope, self.questions))
        return list(dict.fromkeys(text for prompt in self.prompts for text in prompt.warnings))


def decide_requests(
    model: Model, requests: Sequence[DecideRequest]
) -> list[list[Answer] | RowError]:
    """Answer the requests together. One that fails gives its error as a value."""
    found = {}
    for head in dict.fromkeys(request.head for request in requests):
        alike = [request for request in requests if request.head == head]
        found[head] = iter(
            _with_head(model, head, alike)
            if head
            else zero_shot_distributions(model, [p for request in alike for p in request.prompts])
        )
    return [_answers(r, list(islice(found[r.head], len(r.questions)))) for r in requests]


def zero_shot_distributions(model: Model, prompts: Sequence[EncodedRow]) -> list[Distribution]:
    """A question that the model fails on gets NaN."""
    return [
        [np.nan] if isinstance(row, RowError) else np.exp(row - np.logaddexp.reduce(row)).tolist()
        for row in model.log_probs(prompts)
    ]


def candidate_vectors(model: Model, requests: Sequence[DecideRequest]) -> Sequence["Tensor"]:
    """For each question of each request: [candidates, hidden]."""
    fans = [fan for request in requests for fan in request.fans]
    return hidden_state_engine(model).last_hidden(fans).split([len(f.branches) for f in fans])


def loaded_head(model: Model, files: HeadFiles) -> "CandidateHead":
    from prefixscore.tasks._decide.head import load_head

    width = hidden_state_engine(model).hidden_size
    return model.keep(files, lambda: load_head(files, width).to(model.device))


def _with_head(
    model: Model, files: HeadFiles, requests: Sequence[DecideRequest]
) -> list[Distribution]:
    logits = loaded_head(model, files).infer(candidate_vectors(model, requests))
    kinds = [question.type for request in requests for question in request.questions]
    return [
        (row.double() / files.temperatures.get(kind, 1.0)).softmax(0).tolist()
        for row, kind in zip(logits, kinds, strict=True)
    ]


def _answers(request: DecideRequest, distributions: list[Distribution]) -> list[Answer] | RowError:
    if not np.isfinite(np.concatenate(distributions)).all():
        return RowError(f"non-finite score: {NOT_FINITE}")
    return list(map(Question.answer, request.questions, distributions))
