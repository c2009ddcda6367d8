"""Answering encoded decisions, many in one forest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RowError, check_finite, each
from prefixscore._labels.asking.orders import CONSISTENCY, Asked
from prefixscore._model import Model
from prefixscore._table.task import Result
from prefixscore.tasks._decide.head_files import HeadFiles
from prefixscore.tasks._decide.questions import Question
from prefixscore.tasks._decide.zero_shot import Found, zero_shot_answers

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
    prompts: Sequence[Asked] = ()
    """Without a head: the same paths, by part."""
    rotates: bool = False

    @property
    def asked(self) -> Sequence[Asked]:
        return () if self.head else self.prompts

    @property
    def parts(self) -> list[Question]:
        return [part for question in self.questions for part in question.parts()]

    @property
    def size(self) -> int:
        return sum(fan.size + TOKENS_LIKE_A_STATE * len(fan.branches) for fan in self.fans)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(text for prompt in self.prompts for text in prompt.row.warnings))


def decide_requests(model: Model, requests: Sequence[DecideRequest]) -> Iterator[Result | RowError]:
    """Answer the requests together. Gives each one's `answers` and `warnings`."""
    found = {}
    for head in dict.fromkeys(request.head for request in requests):
        alike = [request for request in requests if request.head == head]
        found[head] = iter(
            _with_head(model, head, alike)
            if head
            else zero_shot_answers(model, [one for request in alike for one in request.prompts])
        )
    own = (list(islice(found[request.head], len(request.parts))) for request in requests)
    return each(partial(_decision, model), requests, own)


def zero_shot_distributions(model: Model, prompts: Sequence[Asked]) -> list[Distribution]:
    """A question that the model fails on gets NaN."""
    return [found.distribution for found in zero_shot_answers(model, prompts)]


def candidate_vectors(model: Model, requests: Sequence[DecideRequest]) -> Sequence["Tensor"]:
    """For each question of each request: [candidates, hidden]."""
    fans = [fan for request in requests for fan in request.fans]
    return model.engine.last_hidden(fans).split([len(f.branches) for f in fans])


def loaded_head(model: Model, files: HeadFiles) -> "CandidateHead":
    from prefixscore.tasks._decide.head import load_head

    width = model.engine.hidden_size
    return model.keep(files, lambda: load_head(files, width).to(model.device))


def _with_head(model: Model, files: HeadFiles, requests: Sequence[DecideRequest]) -> list[Found]:
    logits = loaded_head(model, files).infer(candidate_vectors(model, requests))
    kinds = [question.type for request in requests for question in request.parts]
    drift = _drift_of(model, files) if model.drift.token else 0.0
    temperatures = [files.temperatures.get(kind, 1.0) for kind in kinds]
    return [
        Found((row.double() / temperature).softmax(0).tolist(), drift / temperature)
        for row, temperature in zip(logits, temperatures, strict=True)
    ]


def _decision(model: Model, request: DecideRequest, found: list[Found]) -> Result:
    check_finite(*(one.distribution for one in found))
    answers, warnings, left = [], request.warnings, iter(found)
    for question in request.questions:
        own = list(islice(left, len(question.parts())))
        answers.append(question.answer(question.joined([one.distribution for one in own])))
        if request.rotates and question.type != "score":  # whose levels keep their order
            answers[-1][CONSISTENCY] = fmean(one.consistency for one in own)
        for one in own if model.drift.token else ():
            with np.errstate(divide="ignore"):
                close = model.drift.close_call(np.log(one.distribution), one.errors)
            warnings += [f"{warning} (question {question.id})" for warning in close]
    shares = [answer[CONSISTENCY] for answer in answers if CONSISTENCY in answer]
    return {"answers": answers, "warnings": warnings} | (
        {CONSISTENCY: fmean(shares)} if shares else {}
    )


def _drift_of(model: Model, files: HeadFiles) -> float:
    import torch

    def logits(states: np.ndarray) -> np.ndarray:
        """Of sets of four, less each set's mean, since a softmax ignores what they share."""
        sets = loaded_head(model, files).infer(torch.from_numpy(states).split(4))
        return torch.cat([row - row.mean() for row in sets]).numpy()

    return model.keep((files, "drift"), lambda: model.drift.through(logits))
