"""POST /api/score, in the shape that LocalAI's clients send and read."""

from dataclasses import asdict
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field, SkipValidation
from typing_extensions import TypedDict  # pydantic refuses typing's before Python 3.12

from prefixscore._engine.paths import Stats
from prefixscore._errors import or_raise
from prefixscore._http import guards
from prefixscore._http.batcher import Job
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import Limits
from prefixscore._http.tasks import ServedScores
from prefixscore._scorer import Scorer
from prefixscore.tasks._score.results import CandidateScore

# The task checks these values itself, so that its messages are the same everywhere.
TextOrIds = SkipValidation[str | list[int]]
_TASK_OPTIONS = {"top_k", "top_logprobs", "normalize", "truncate"}
_TASK_OPTIONS |= {"chat", "end_turn", "system", "chat_options"}


class ScoreBody(BaseModel):
    model_config = ConfigDict(
        strict=True,
        extra="allow",
        json_schema_extra={
            "examples": [{"prompt": "The capital of Italy is", "candidates": [" Rome", " Paris"]}]
        },
    )

    model: str | None = None
    prompt: SkipValidation[str | list[int] | list[dict[str, Any]]]
    candidates: Annotated[list[TextOrIds], Field(min_length=1)]
    include_token_logprobs: bool | None = None
    length_normalize: bool | None = None
    top_k: Annotated[int, Field(ge=1)] | None = None
    top_logprobs: Annotated[int, Field(ge=0, le=100)] | None = None
    normalize: Literal["token", "char"] | None = None
    truncate: Literal["left"] | None = None
    chat: bool | None = None
    end_turn: bool | None = None
    system: str | None = None
    chat_options: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None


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
    tokens: NotRequired[list[Token] | None]


class ScoreReply(TypedDict):
    model: str
    candidates: list[Candidate]
    best: int
    warnings: list[str]
    usage: Stats


def routes(catalog: Catalog, limits: Limits) -> APIRouter:
    router = router_for()

    @router.post("/api/score")
    async def score(body: ScoreBody) -> ScoreReply:
        """The log-probability of each candidate after the prompt."""
        served = catalog.find(body.model)
        count = len(body.candidates)
        before = sum(map(guards.length_of, (body.prompt, body.system, body.tools)))
        characters = before * count + sum(map(guards.length_of, body.candidates))
        guards.check_paths("candidates", count, characters, limits)

        def prepare(scorer: Scorer) -> list[Job]:
            if not scorer.info.gives_log_probs:
                cause = f"{served.name} has no output layer, so it cannot give log-probabilities"
                raise HTTPException(400, f"model: {cause}; use it with /api/evaluate or /v2/rerank")
            options = body.model_dump(include=_TASK_OPTIONS, exclude_none=True, warnings=False)
            task = ServedScores(token_logprobs=bool(body.include_token_logprobs), **options)
            row = {"prompt": body.prompt, "candidates": body.candidates, "tools": body.tools}
            request = or_raise(*scorer.prepare(task, [row]))
            return [Job(ServedScores(), request, [request.row.fan])]  # the request has the options

        [scores], usage = await served.answer(prepare)
        return {
            "model": served.name,
            "candidates": [_candidate(score, body) for score in scores],
            "best": scores.best,
            "warnings": [*scores.warnings, *_unknown_fields(body)],
            "usage": usage,
        }

    return router


def _unknown_fields(body: ScoreBody) -> list[str]:
    return [
        f"unknown field: {name!r:.60} was ignored" for name in list(body.model_extra or ())[:16]
    ]


def _candidate(score: CandidateScore, body: ScoreBody) -> Any:
    fields = asdict(score)
    if not score.num_tokens:  # LocalAI's clients expect numbers here
        fields.update(log_prob=0.0, length_normalized_log_prob=0.0)
    if not body.length_normalize:
        del fields["length_normalized_log_prob"]
    del fields["baseline_log_prob"]
    for token in fields["tokens"] or ():
        for rival in token["top_logprobs"] or [token]:
            del rival["top_logprobs"]
    if not (body.include_token_logprobs or body.top_logprobs):
        del fields["tokens"]
    return fields
