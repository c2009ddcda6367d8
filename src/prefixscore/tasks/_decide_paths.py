"""What the model reads for a decision. The state comes first, so all its questions share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from prefixscore._engine.paths import Tokens
from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._models.agentjev import hidden_state_engine
from prefixscore._text import rule
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._questions import Question
from prefixscore.tasks._score import ScoreTask
from prefixscore.tasks._scores import ScoreRequest

_STATE_MARK = "[STATE]"
_MESSAGE, _REPLY = "prefixscore-message", "prefixscore-reply"


def zero_shot_prompts(
    model: Model, state: str, questions: Sequence[Question], *, list_options: bool
) -> list[ScoreRequest]:
    """For each question, a prompt whose candidates' probabilities are its distribution."""
    context = model.engine.backbone.context
    if context and len(state) > context:  # refuse it before it is copied for every candidate
        _check_length(len(model.tokenizer.encode([state])[0]), context, "the state has")
    requests = []
    for question in questions:
        with _naming(question):
            prompt, replies = _prompt_and_replies(model, state, question, list_options)
            requests.append(ScoreTask()._request(model, prompt, replies))
    return requests


def head_paths(model: Model, state: str, questions: Sequence[Question]) -> list[list[Tokens]]:
    """For each question, its candidates' paths in the form that AgentJev's heads are trained on."""
    backbone = hidden_state_engine(model).backbone
    marked = state if state.startswith(_STATE_MARK) else f"{_STATE_MARK} {state}"
    [opening] = model.tokenizer.encode([marked])
    paths = []
    for question in questions:
        described = (f"\n[CANDIDATE] {text}" for text in question.descriptions)
        asked, *endings = model.tokenizer.encode([f"\n[QUESTION] {question.text}", *described])
        with _naming(question):
            longest = len(opening) + len(asked) + max(map(len, endings))
            _check_length(longest, backbone.context, "a path has")
            rule.check_vocabulary(
                rule.EncodedRow([opening, asked, *endings], []), backbone.vocabulary
            )
        paths.append([np.concatenate([opening, asked, ending]) for ending in endings])
    return paths


def _prompt_and_replies(
    model: Model, state: str, question: Question, list_options: bool
) -> tuple[str, list[str]]:
    # One line each, so that the end of the line ends the reply: "no" can lose to "no idea".
    lines = [text.replace("\r", "\\r").replace("\n", "\\n") for text in question.descriptions]
    message = f"{state}\n\nQuestion: {question.text}"
    if list_options:
        listed = sorted(lines) if question.type == "choice" else lines
        message += "\nOptions:" + "".join(f"\n- {line}" for line in listed)
    if not model.tokenizer.hf.chat_template:
        return f"{message}\nAnswer:", [f" {line}\n" for line in lines]
    before, between, after = model.keep("chat turn", lambda: _chat_turn(model.tokenizer))
    return before + message + between, [line + after for line in lines]


def _chat_turn(tokenizer: Tokenizer) -> tuple[str, str, str]:
    """The template's text before a message, between it and the reply, and ending the reply.

    A finished exchange is rendered, as a generation prompt may open a block of reasoning.
    """
    exchange = [{"role": "user", "content": _MESSAGE}, {"role": "assistant", "content": _REPLY}]
    try:
        text = tokenizer.hf.apply_chat_template(exchange, tokenize=False)
    except Exception:  # a template may raise anything
        text = ""
    if _REPLY not in text:
        text = tokenizer.chat_prompt(_MESSAGE) + _REPLY
    before, found, rest = text.partition(_MESSAGE)
    if not found:
        raise RowError("chat template failed: it leaves the user's message out")
    between, _, after = rest.partition(_REPLY)
    return before, between, after.rstrip() or "\n"


def _check_length(tokens: int, context: int | None, subject: str) -> None:
    if context and tokens > context:
        raise RowError(f"too long: {subject} {tokens} tokens, but the model's context is {context}")


@contextmanager
def _naming(question: Question) -> Iterator[None]:
    try:
        yield
    except RowError as error:
        raise RowError(f"{error} (question {question.id!r:.60})") from None
