"""OpenAI's completions and chat completions, for scoring: they give one new token at most."""

import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from typing import Annotated, Any, Literal

from fastapi import APIRouter, HTTPException, Response
from pydantic import BaseModel, Field, SkipValidation
from pydantic_core import to_json

from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import or_raise
from prefixscore._http import sizes
from prefixscore._http.batcher import Job
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog, ServedModel
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Body, example
from prefixscore._http.scorer import ServedScorer
from prefixscore._http.threads import in_thread
from prefixscore._text.spelling import Speller
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._echo import EchoRequest, EchoTask, Prompt, Reading, prompt_texts

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=20)]

# For each parameter that would change the result, the values at which it does not.
_NEUTRAL: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(["n", "best_of"], (1,)),
    **dict.fromkeys(["temperature", "presence_penalty", "frequency_penalty", "stream"], (0,)),
    **dict.fromkeys(["stop", "suffix", "logit_bias"], ("", [], {})),
    "tool_choice": ("auto",),
    "response_format": ({"type": "text"},),
}
_ONLY_FOR_A_NEW_TOKEN = ("temperature", "stop")


class Common(Body):
    max_tokens: Count | None = Field(None, description="0 or 1. A new token is the likeliest.")
    temperature: float | None = None
    n: int | None = None
    stream: bool | None = None
    stop: str | list[str] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    # These cannot change which token is the likeliest.
    top_p: float | None = None
    seed: int | None = None
    user: str | None = None

    def check(self, new_tokens: int | None, allowed: tuple[int, ...]) -> None:
        if new_tokens not in allowed:
            values = " or ".join(map(str, allowed))
            raise HTTPException(
                400, f"max_tokens: it must be {values}, as this server scores and does not generate"
            )
        for name, neutral in _NEUTRAL.items():
            value = getattr(self, name, None)
            if value not in (None, *neutral) and (new_tokens or name not in _ONLY_FOR_A_NEW_TOKEN):
                usual = to_json(False if name == "stream" else neutral[0]).decode()
                raise HTTPException(400, f"{name}: only {usual} is supported")


class CompletionBody(Common):
    model_config = example(prompt="It is late", echo=True, logprobs=1, max_tokens=0)

    prompt: SkipValidation[str | list[int] | list[str] | list[list[int]]]
    echo: bool | None = None
    logprobs: Alternatives | None = None
    best_of: int | None = None
    suffix: str | None = None


class ChatBody(Common):
    model_config = example(messages=[{"role": "user", "content": "Late?"}], max_tokens=1)

    messages: Annotated[list[dict[str, Any]], Field(min_length=1, fail_fast=True)]
    max_completion_tokens: Count | None = None
    logprobs: bool | None = None
    top_logprobs: Alternatives | None = None
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    response_format: dict[str, Any] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    # These say only how OpenAI would store, bill or cache the call.
    store: bool | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class Completion(BaseModel):
    id: str
    object: Literal["text_completion", "chat.completion"]
    created: int
    model: str
    choices: list[dict[str, Any]]
    usage: dict[str, Any]


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for("openai")

    @router.post("/v1/completions", response_model=Completion)
    async def completions(body: CompletionBody) -> Response:
        """With `echo` and `logprobs`, the log-probability of every token of each prompt."""
        served, given = catalog.find(body.model), body.prompt
        body.check(body.max_tokens, (0, 1))
        several = isinstance(given, list) and given and isinstance(given[0], str | list)
        prompts: list[Any] = list(given) if several else [given]
        sizes.check_count("prompt", len(prompts), limits)
        sizes.check_characters("prompt", sum(map(sizes.length_of, prompts)), limits)
        task = EchoTask(echo=bool(body.echo) and body.logprobs is not None, top=body.logprobs or 1)

        def check(scorer: ServedScorer) -> None:
            if body.logprobs is not None:
                listed = prompts if body.echo else [[0]] * len(prompts)  # or only each new token
                sizes.check_reply("prompt", listed, body.logprobs, scorer.tokenizer, limits)
            sizes.check_longest({f"prompt {n}": one for n, one in enumerate(prompts)}, scorer)

        tokenizer, read, usage = await _read(served, task, {"prompts": prompts}, check)

        def reply() -> Response:
            choices = [_choice(tokenizer, *both, body) for both in read]
            return _reply("text_completion", served, choices, read, usage, body.max_tokens or 0)

        return await in_thread(reply)  # a batch can have a hundred thousand tokens

    @router.post("/v1/chat/completions", response_model=Completion)
    async def chat_completions(body: ChatBody) -> Response:
        """The likeliest first token of the assistant's reply, and its rivals."""
        served = catalog.find(body.model)
        body.check(body.max_completion_tokens or body.max_tokens, (1,))
        if body.top_logprobs and not body.logprobs:
            raise HTTPException(400, "top_logprobs: it needs logprobs to be true")
        sizes.check_messages("messages", body.messages, limits)
        options = {"chat_options": body.chat_template_kwargs, **limits.of_images}
        task = EchoTask(top=body.top_logprobs or 1, **options)
        messages = [
            m | {"role": "system"} if m.get("role") == "developer" else m for m in body.messages
        ]
        row = {"messages": messages, "tools": body.tools}
        tokenizer, read, usage = await _read(
            served, task, row, lambda scorer: served.check_can_chat(scorer, "messages")
        )
        [(_, reading)] = read
        rivals = [_chat_token(tokenizer.speller, *one) for one in _pairs(reading.top[-1].tolist())]
        text, finish = _new_token(tokenizer, reading)
        logprobs = {"content": [rivals[0] | {"top_logprobs": rivals[: body.top_logprobs or 0]}]}
        choice = {
            "message": {"role": "assistant", "content": text},
            "logprobs": logprobs if body.logprobs else None,
            "finish_reason": finish,
        }
        return _reply("chat.completion", served, [choice], read, usage, 1)

    return router


async def _read(
    served: ServedModel, task: EchoTask, row: dict[str, Any], check: Callable[[ServedScorer], None]
) -> tuple[Tokenizer, list[tuple[Prompt, Reading]], Stats]:
    prepared: list[EchoRequest] = []

    def prepare(scorer: ServedScorer) -> list[Job]:
        served.check_can_score(scorer)
        check(scorer)
        prepared.append(or_raise(*scorer.prepare(task, [row])))
        return [Job(EchoTask(), prepared[0], prepared[0].fans)]  # the request has the options

    [readings], usage = await served.answer(prepare)
    return await served.tokenizer(), list(zip(prepared[0].prompts, readings, strict=True)), usage


def _choice(
    tokenizer: Tokenizer, prompt: Prompt, reading: Reading, body: CompletionBody
) -> dict[str, Any]:
    by_token = prompt.text is None or (body.echo and body.logprobs is not None)
    texts = prompt_texts(tokenizer, prompt) if by_token else [prompt.text or ""]
    skipped, new, finish = 0 if body.echo else len(texts), "", "length"
    if body.max_tokens:
        new, finish = _new_token(tokenizer, reading)
    choice = {"text": "".join(texts[skipped:]) + new, "logprobs": None, "finish_reason": finish}
    if body.logprobs is None:
        return choice

    # A reading's row is for the token after its own, so the prompt's first token has none.
    values, tops = reading.log_probs[:-1].tolist(), reading.top.tolist()
    tokens = prompt.tokens[len(prompt.tokens) - len(values) :].tolist()
    if body.max_tokens:
        token, value = next(_pairs(tops[-1]))
        tokens.append(token)
        texts.append(tokenizer.speller.name(token))
        values.append(value)
    own = zip(tokens, texts[len(texts) - len(values) :], values, strict=True)
    alternatives = [None] * bool(body.echo) + [
        _by_name(tokenizer.speller, [*_pairs(top)][: body.logprobs], *chosen)
        for chosen, top in zip(own, tops, strict=False)
    ]
    choice["logprobs"] = {  # type: ignore[assignment]
        "tokens": texts[skipped:],
        "token_logprobs": [None] * bool(body.echo) + values,
        "top_logprobs": alternatives,
        "text_offset": [*accumulate(map(len, texts), initial=0)][skipped:-1],
    }
    return choice


def _pairs(top: list[list[float]]) -> Iterator[tuple[int, float]]:
    """The likeliest tokens in one place, each with its log-probability."""
    return ((int(token), value) for value, token in zip(*top, strict=True))


def _by_name(
    speller: Speller, rivals: list[tuple[int, float]], own: int, text: str, value: float
) -> dict[str, float]:
    """The rivals and the token itself. One whose name is taken goes by its id, as in vLLM."""
    listed: dict[str, float] = {}
    for token, log_prob in rivals:
        name = text if token == own else speller.name(token)
        is_taken = token != own and (name == text or name in listed)
        listed[f"token_id:{token}" if is_taken else name] = log_prob
    listed.setdefault(text, value)
    return listed


def _new_token(tokenizer: Tokenizer, reading: Reading) -> tuple[str, str]:
    """Its text, and the reason to finish."""
    token = int(reading.top[-1, 1, 0])
    if token == tokenizer.hf.eos_token_id:
        return "", "stop"
    return tokenizer.speller.alone(token), "length"


def _chat_token(speller: Speller, token: int, log_prob: float) -> dict[str, Any]:
    return {"token": speller.name(token), "logprob": log_prob, "bytes": [*speller.bytes_of(token)]}


def _reply(
    kind: str,
    served: ServedModel,
    choices: list[dict[str, Any]],
    read: list[tuple[Prompt, Reading]],
    usage: Stats,
    new_tokens: int,
) -> Response:
    given, added = sum(len(prompt.tokens) for prompt, _ in read), new_tokens * len(choices)
    reply = {
        "id": f"cmpl-{uuid.uuid4().hex}",
        "object": kind,
        "created": int(time.time()),
        "model": served.name,
        "choices": [{"index": index, **choice} for index, choice in enumerate(choices)],
        "usage": {
            "prompt_tokens": given,
            "completion_tokens": added,
            "total_tokens": given + added,
            "prompt_tokens_details": {"cached_tokens": max(given - usage.computed_tokens, 0)},
        },
    }
    return Response(to_json(reply), media_type="application/json")
