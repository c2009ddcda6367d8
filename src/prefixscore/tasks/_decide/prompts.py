"""What the model reads for a decision. The state comes first, so all its questions share it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Ragged
from prefixscore._errors import RowError, each, or_raise, reworded
from prefixscore._model import Model
from prefixscore._text import rule
from prefixscore._text.chat import Slot
from prefixscore._text.rule import EncodedRow
from prefixscore.tasks._decide.questions import Question

_STATE_MARK = "[STATE]"


def zero_shot_prompts(
    model: Model,
    state: str,
    questions: Sequence[Question],
    slot_after: Callable[[str], Slot] | None,
    *,
    list_options: bool,
) -> list[EncodedRow]:
    """For each question, a prompt whose candidates' probabilities are its distribution.

    `slot_after` puts a message through the chat template, if there is one.
    """
    context = model.limits.context
    model.tokenizer.refuse_huge(state, context, "the state")
    if context and len(state) > context:  # refuse it before it is copied for every candidate
        rule.check_length(len(model.tokenizer.encode([state])[0]), context, "the state has ")
    asked = each(lambda one: _prompt_and_replies(state, one, slot_after, list_options), questions)
    requests = []
    for question, request in zip(questions, model.encode(asked), strict=True):
        with _naming(question):
            requests.append(or_raise(request))
    return requests


def head_fans(model: Model, state: str, questions: Sequence[Question]) -> list[Fan]:
    """For each question, its candidates' paths in the form that AgentJev's heads are trained on."""
    marked = state if state.startswith(_STATE_MARK) else f"{_STATE_MARK} {state}"
    texts = (text for question in questions for text in (question.text, *question.descriptions))
    for text, what in ((state, "the state"), (max(texts, key=len), "a question")):
        model.tokenizer.refuse_huge(text, model.limits.context, what)
    [opening] = model.tokenizer.encode([marked])
    fans = []
    for question in questions:
        described = (f"\n[CANDIDATE] {text}" for text in question.descriptions)
        asked, *endings = model.tokenizer.encode([f"\n[QUESTION] {question.text}", *described])
        fan = Fan(np.concatenate([opening, asked]), Ragged.of(endings))
        with _naming(question):
            rule.check_length(fan.longest, model.limits.context, "a path has ")
            rule.check_tokens(fan, model.limits)
        fans.append(fan)
    return fans


def _prompt_and_replies(
    state: str, question: Question, slot_after: Callable[[str], Slot] | None, list_options: bool
) -> tuple[str, list[str]]:
    # One line each, so that the end of the line ends the reply: "no" can lose to "no idea".
    lines = [text.replace("\r", "\\r").replace("\n", "\\n") for text in question.descriptions]
    message = f"{state}\n\nQuestion: {question.text}"
    if list_options:
        listed = sorted(lines) if question.type == "choice" else lines
        message += "\nOptions:" + "".join(f"\n- {line}" for line in listed)
    if not slot_after:
        return f"{message}\nAnswer:", [f" {line}\n" for line in lines]
    slot = slot_after(message)
    return slot.prompt, [line + (slot.end.rstrip() or "\n") for line in lines]


def _naming(question: Question) -> AbstractContextManager[None]:
    return reworded("", RowError, after=f" (question {question.id!r:.60})", to=RowError)
