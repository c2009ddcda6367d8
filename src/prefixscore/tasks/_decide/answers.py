"""Answering encoded decisions, many in one forest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from prefixscore._engine.trie.fans import Fan, branch_counts
from prefixscore._errors import RowError, check_finite, each
from prefixscore._model import Model
from prefixscore._table.task import Result
from prefixscore._text.nesting import separate_totals
from prefixscore._text.rule import NO_START, EncodedRow
from prefixscore.tasks._decide.head_files import HeadFiles
from prefixscore.tasks._decide.questions import Question

if TYPE_CHECKING:
    from torch import Tensor

    from prefixscore.tasks._decide.head import CandidateHead

Distribution = list[float]
TOKENS_LIKE_A_STATE = 32  # what a path's final hidden state takes in memory


@dataclass(frozen=True, slots=True)
class DecideRequest:
    """One state's checked questions, with the token paths of each of their parts."""

    questions: list[Question]
    fans: list[Fan]
    head: HeadFiles | None = None
    prompts: Sequence[EncodedRow] = ()
    """Without a head: the same paths, as one row for each part."""

    @property
    def parts(self) -> list[Question]:
        return [part for question in self.questions for part in question.parts()]

    @property
    def size(self) -> int:
        return sum(fan.size + TOKENS_LIKE_A_STATE * len(fan.branches) for fan in self.fans)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for prompt in self.prompts for text in prompt.warnings))


def decide_requests(model: Model, requests: Sequence[DecideRequest]) -> Iterator[Result | RowError]:
    """Answer the requests together. Gives each one's `answers` and `warnings`."""
    found = {}
    for head in dict.fromkeys(request.head for request in requests):
        alike = [request for request in requests if request.head == head]
        found[head] = iter(
            _with_head(model, head, alike)
            if head
            else zero_shot_distributions(model, [p for request in alike for p in request.prompts])
        )
    own = (list(islice(found[request.head], len(request.fans))) for request in requests)
    return each(partial(_decision, model), requests, own)


def zero_shot_distributions(model: Model, prompts: Sequence[EncodedRow]) -> list[Distribution]:
    """A question that the model fails on gets NaN."""
    fans = [prompt.fan for prompt in prompts]
    totals = separate_totals(fans, model.engine.score(fans)) if fans else np.empty(0)
    return list(map(_softmax, prompts, np.split(totals, np.cumsum(branch_counts(fans)))))


def _softmax(prompt: EncodedRow, totals: np.ndarray) -> Distribution:
    if not np.isfinite(totals).all():
        return [np.nan]
    shares = np.zeros(len(prompt.starts))
    shares[prompt.starts != NO_START] = np.exp(totals - np.logaddexp.reduce(totals))
    return shares.tolist()


def candidate_vectors(model: Model, requests: Sequence[DecideRequest]) -> Sequence["Tensor"]:
    """For each question of each request: [candidates, hidden]."""
    fans = [fan for request in requests for fan in request.fans]
    return model.engine.last_hidden(fans).split([len(f.branches) for f in fans])


def loaded_head(model: Model, files: HeadFiles) -> "CandidateHead":
    from prefixscore.tasks._decide.head import load_head

    width = model.engine.hidden_size
    return model.keep(files, lambda: load_head(files, width).to(model.device))


def _with_head(
    model: Model, files: HeadFiles, requests: Sequence[DecideRequest]
) -> list[Distribution]:
    logits = loaded_head(model, files).infer(candidate_vectors(model, requests))
    kinds = [question.type for request in requests for question in request.parts]
    return [
        (row.double() / files.temperatures.get(kind, 1.0)).softmax(0).tolist()
        for row, kind in zip(logits, kinds, strict=True)
    ]


def _decision(model: Model, request: DecideRequest, distributions: list[Distribution]) -> Result:
    check_finite(np.concatenate(distributions))
    found = iter(distributions)
    answers = [q.answer(q.joined(list(islice(found, len(q.parts()))))) for q in request.questions]
    close = _close_calls(model, request, distributions) if model.drift.token else ()
    return {"answers": answers, "warnings": [*request.warnings, *close]}


def _close_calls(
    model: Model, request: DecideRequest, distributions: list[Distribution]
) -> Iterator[str]:
    for question, fan, shares in zip(request.parts, request.fans, distributions, strict=True):
        errors: np.ndarray | float
        if head := request.head:
            errors = _drift_of(model, head) / head.temperatures.get(question.type, 1.0)
        else:
            errors = model.drift.of_totals(fan.branches.lengths)
        with np.errstate(divide="ignore"):
            scores = np.log(shares)
        for warning in model.drift.close_call(scores, errors):
            yield f"{warning} (question {question.id})"


def _drift_of(model: Model, files: HeadFiles) -> float:
    import torch

    def logits(states: np.ndarray) -> np.ndarray:
        """Of sets of four, less each set's mean, since a softmax ignores what they share."""
        sets = loaded_head(model, files).infer(torch.from_numpy(states).split(4))
        return torch.cat([row - row.mean() for row in sets]).numpy()

    return model.keep((files, "drift"), lambda: model.drift.through(logits))
