"""What the model reads for a decision. The state comes first, so all its questions share it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Ragged, Tokens
from prefixscore._errors import RowError, each, or_raise, reworded
from prefixscore._labels.asking.orders import Asked, Posed, encode_posed
from prefixscore._model import Model
from prefixscore._text import rule
from prefixscore.tasks._decide.questions import Question

STATE_MARK = "[STATE]"


def zero_shot_prompts(
    model: Model,
    state: str,
    questions: Sequence[Question],
    pose: Callable[[Question, Question], Posed],
) -> list[Asked]:
    """For each part of each question. `pose` takes the question and the part."""
    context = model.limits.context
    model.tokenizer.refuse_huge(state, context, "the state")
    if context and len(state) > context:  # refuse it before it is copied for every candidate
        rule.check_length(len(model.tokenizer.encode([state])[0]), context, "the state has ")
    wholes, parts = zip(*((one, part) for one in questions for part in one.parts()), strict=True)
    prompts = []
    for question, asked in zip(wholes, encode_posed(model, each(pose, wholes, parts)), strict=True):
        with _naming(question):
            prompts.append(or_raise(asked))
    return prompts


def head_fans(model: Model, state: str, questions: Sequence[Question]) -> list[Fan]:
    """For each question, its candidates' paths in the form that AgentJev's heads are trained on."""
    opening, fans = marked_state(model, state, questions), []
    for question in questions:
        described = (f"\n[CANDIDATE] {text}" for text in question.descriptions)
        asked, *endings = model.tokenizer.encode([f"\n[QUESTION] {question.text}", *described])
        fan = Fan(np.concatenate([opening, asked]), Ragged.of(endings))
        fans.append(checked_fan(model, fan, question))
    return fans


def marked_state(model: Model, state: str, questions: Sequence[Question]) -> Tokens:
    """The state as a head reads it. It refuses a huge state or question first."""
    marked = state if state.startswith(STATE_MARK) else f"{STATE_MARK} {state}"
    texts = (text for question in questions for text in (question.text, *question.descriptions))
    for text, what in ((state, "the state"), (max(texts, key=len), "a question")):
        model.tokenizer.refuse_huge(text, model.limits.context, what)
    return model.tokenizer.encode([marked])[0]


def checked_fan(model: Model, fan: Fan, question: Question) -> Fan:
    with _naming(question):
        rule.check_length(fan.longest, model.limits.context, "a path has ")
        rule.check_tokens(fan, model.limits)
    return fan


def _naming(question: Question) -> AbstractContextManager[None]:
    return reworded("", RowError, after=f" (question {question.id!r:.60})", to=RowError)
