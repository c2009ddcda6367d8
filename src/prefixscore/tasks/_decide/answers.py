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
from prefixscore.tasks._decide.prompts import head_fans
from prefixscore.tasks._decide.questions import Question, State
from prefixscore.tasks._decide.readout.answering import loaded_kernels, readout_answers
from prefixscore.tasks._decide.readout.vectors import readout_fans
from prefixscore.tasks._decide.scope import check_scope
from prefixscore.tasks._decide.zero_shot import Found, zero_shot_answers

if TYPE_CHECKING:
    from prefixscore.tasks._decide.head import CandidateHead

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


def prepared_for(
    model: Model, files: HeadFiles, state: State, asked: list[Question]
) -> DecideRequest:
    check_scope(files.scope, asked)
    files.check_reads(images=bool(state.images))
    if files.readouts:
        return DecideRequest(
            asked, readout_fans(model, state, asked, files.readouts_for(asked)), files
        )
    parts = [part for question in asked for part in question.parts()]
    return DecideRequest(asked, head_fans(model, state.text, parts), files)


def load_weights(model: Model, files: HeadFiles) -> None:
    (loaded_kernels if files.readouts else _loaded_head)(model, files)


def _loaded_head(model: Model, files: HeadFiles) -> "CandidateHead":
    from prefixscore.tasks._decide.head import load_head

    width = model.engine.hidden_size
    return model.keep(files, lambda: load_head(files, width).to(model.device))


def _with_head(model: Model, files: HeadFiles, requests: Sequence[DecideRequest]) -> list[Found]:
    if files.readouts:
        return readout_answers(model, files, [(one.questions, one.fans) for one in requests])
    fans = [fan for request in requests for fan in request.fans]
    vectors = model.engine.last_hidden(fans).split([len(fan.branches) for fan in fans])
    logits = _loaded_head(model, files).infer(vectors)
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
        cuts = request.head.thresholds_for(question) if request.head else None
        answers.append(question.answer(question.joined([one.distribution for one in own]), cuts))
        if request.rotates and question.type != "score":  # whose levels keep their order
            answers[-1][CONSISTENCY] = fmean(one.consistency for one in own)
        for place, one in enumerate(own if model.drift.token else ()):
            even = [cuts[place], 1 - cuts[place]] if cuts else 1
            with np.errstate(divide="ignore"):
                close = model.drift.close_call(np.log(one.distribution) - np.log(even), one.errors)
            warnings += [f"{warning} (question {question.id})" for warning in close]
    shares = [answer[CONSISTENCY] for answer in answers if CONSISTENCY in answer]
    return {"answers": answers, "warnings": warnings} | (
        {CONSISTENCY: fmean(shares)} if shares else {}
    )


def _drift_of(model: Model, files: HeadFiles) -> float:
    import torch

    def logits(states: np.ndarray) -> np.ndarray:
        """Of sets of four, less each set's mean, since a softmax ignores what they share."""
        sets = _loaded_head(model, files).infer(torch.from_numpy(states).split(4))
        return torch.cat([row - row.mean() for row in sets]).numpy()

    return model.keep((files, "drift"), lambda: model.drift.through(logits))
