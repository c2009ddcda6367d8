"""POST /api/score, in the shape that LocalAI's clients send and read."""

from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, HTTPException, Response
from pydantic import Field, SkipValidation
from pydantic_core import to_json
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from prefixscore._engine.trie.fans import Stats
from prefixscore._errors import or_raise
from prefixscore._http import sizes
from prefixscore._http.batcher import Job
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Asking, Images, Lenient, example
from prefixscore._http.scorer import ServedScorer
from prefixscore._http.threads import in_thread
from prefixscore._labels.asking.letters import order_count
from prefixscore.tasks import ScoreTask
from prefixscore.tasks._score.task import lone_row_options

# The task checks these values itself, so that its messages are the same everywhere.
TextOrIds = SkipValidation[str | list[int]]
_TASK_OPTIONS = {"top_k", "top_logprobs", "normalize", "truncate", "shots", "letters", "rotations"}
_TASK_OPTIONS |= {"chat", "end_turn", "system", "chat_options", "chat_template"}


class ScoreBody(Lenient, Asking):
    model_config = example(prompt="The capital of Italy is", candidates=[" Rome", " Paris"])

    model: str | None = None
    prompt: SkipValidation[str | list[int] | list[dict[str, Any]]]
    candidates: Annotated[list[TextOrIds], Field(min_length=1)]
    images: Images = None
    include_token_logprobs: bool | None = None
    token_logprobs: bool | None = Field(None, description="The same, by its name in Python.")
    length_normalize: bool | None = None
    baseline: str | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    normalize: Literal["token", "char"] | None = None
    truncate: Literal["left"] | None = None
    chat: bool | None = None
    end_turn: bool | None = None
    system: str | None = None
    chat_options: dict[str, Any] | None = None
    chat_template: str | None = Field(None, description="It needs --allow-chat-templates.")
    tools: list[dict[str, Any]] | None = None

    @property
    def lists_tokens(self) -> bool:
        return bool(self.include_token_logprobs or self.token_logprobs or self.top_logprobs)


class Token(TypedDict):
    token: str
    token_id: int
    log_prob: float
    top_logprobs: NotRequired[list[dict[str, Any]]]


class Candidate(TypedDict):
    log_prob: float | None
    num_tokens: int
    probability: float | None
    is_greedy: bool | None
    length_normalized_log_prob: NotRequired[float | None]
    baseline_log_prob: NotRequired[float | None]
    tokens: NotRequired[list[Token] | None]


class ScoreReply(TypedDict):
    model: str
    candidates: list[Candidate]
    best: int
    consistency: NotRequired[float]
    warnings: list[str]
    usage: Stats


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for()

    @router.post("/api/score", response_model=ScoreReply)
    async def score(body: ScoreBody) -> Response:
        """The log-probability of each candidate after the prompt."""
        served, ignored = catalog.find(body.model), body.unknown_fields(ScoreTask)
        if body.chat_template is not None and not catalog.options.allow_chat_templates:
            cause = "a template is a program, which this server runs only under"
            raise HTTPException(400, f"chat_template: {cause} --allow-chat-templates")
        _check_size(body, limits)

        def prepare(scorer: ServedScorer) -> list[Job]:
            served.check_can_score(scorer)
            if body.chat and not body.chat_template:
                served.check_can_chat(scorer, "chat")
            texts: dict[str, Any] = {f"candidate {n}": c for n, c in enumerate(body.candidates)}
            if not (body.truncate or body.chat or body.images):
                texts |= {"the prompt": body.prompt, "the baseline": body.baseline}
            sizes.check_longest(texts, scorer)
            if body.lists_tokens:
                rivals = body.top_logprobs or 0
                sizes.check_reply("candidates", body.candidates, rivals, scorer.tokenizer, limits)
            task = ScoreTask(
                token_logprobs=body.lists_tokens,
                **lone_row_options(body.baseline, body.examples, body.candidates, body.images),
                **limits.of_images,
                **body.model_dump(include=_TASK_OPTIONS, exclude_none=True, warnings=False),
            )
            request = or_raise(*scorer.prepare(task, [dict(body) | {"images": body.images or []}]))
            return [Job(ScoreTask(), request, request.fans)]  # the request has the options

        [result], usage = await served.answer(prepare)

        def reply() -> Response:
            found: ScoreReply = {
                "model": served.name,
                "candidates": [_candidate(score, body) for score in result["scores"]],
                "best": result["best"],
                "warnings": [*result["warnings"], *ignored],
                "usage": usage,
            }
            if body.rotations:
                found["consistency"] = result["consistency"]
            return Response(to_json(found), media_type="application/json")

        return await in_thread(reply) if body.lists_tokens else reply()

    return router


def _check_size(body: ScoreBody, limits: RequestLimits) -> None:
    sizes.check_count("candidates", len(body.candidates), limits)
    sizes.check_images([dict(body), *(body.examples or ())], limits)
    prompts = {"prompt": body.prompt, "baseline": body.baseline}
    around = body.system, body.tools, body.chat_options, body.chat_template
    shared = sum(map(sizes.length_of, around)) * len(body.candidates)
    shared += sum(map(sizes.length_of, body.candidates))
    characters, listed = 0, sum(map(sizes.length_of, body.candidates)) + 4 * len(body.candidates)
    sizes.check_messages("examples", body.examples, limits)
    turns = 0  # the examples and the prompt make one chat
    for solved in body.examples or ():
        turns += max(sizes.message_count(solved.get("prompt")), 1) + 1
        own, listings = sizes.length_without_images([solved]), _listings(solved.get("prompt"), body)
        shared += (own + (own + listed) * listings) * len(body.candidates) + listed
    for field, prompt in prompts.items():
        if body.chat or body.images:
            sizes.check_messages(field, prompt, limits, turns)
        if prompt is not None:
            length = sizes.length_without_images(prompt) + listed * _listings(prompt, body)
            characters += length * len(body.candidates) + shared
    characters *= order_count(len(body.candidates), body.rotations)
    sizes.check_characters("candidates", characters, limits)


def _listings(prompt: object, body: ScoreBody) -> int:
    """How often the options are written into it."""
    return prompt.count("{options}") if body.letters and isinstance(prompt, str) else 0


def _candidate(score: Any, body: ScoreBody) -> Candidate:
    """Its batch may have held requests for more fields than this one asks for."""
    if not score["num_tokens"]:  # LocalAI's clients expect numbers for it
        score |= {"log_prob": 0.0, "length_normalized_log_prob": 0.0}
    names = ["log_prob", "num_tokens", "probability", "is_greedy"]
    names += ["length_normalized_log_prob"] * bool(body.length_normalize)
    names += ["baseline_log_prob"] * (body.baseline not in (None, "none"))
    found: Any = {name: score[name] for name in names + ["tokens"] * body.lists_tokens}
    for token in found.get("tokens") or ():
        if not token.get("top_logprobs"):
            token.pop("top_logprobs", None)
    return found
