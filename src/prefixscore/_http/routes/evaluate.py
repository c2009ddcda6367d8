"""POST /api/evaluate: typed decisions in AgentJev's shape."""

import time
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, HTTPException
from pydantic import Field, SkipValidation
from typing_extensions import TypedDict

from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Asking, Images, Lenient, example
from prefixscore._http.routes.decisions import About, Content, counting_options, decide
from prefixscore.tasks import DecideTask


class Question(TypedDict, total=False):
    id: str
    type: Literal["boolean", "choice", "multi", "score"]
    question: Content
    instructions: Content
    criteria: dict[Literal["true", "false"], Content]
    options: dict[str, Content] | list[Content]
    levels: list[SkipValidation[str | float | dict[str, Any] | list[Any]]]


class Asked(Lenient):
    id: str | int | None = None
    state: Content | None = None
    images: Images = None
    questions: list[SkipValidation[Question]] | None = None


class EvaluateBody(Asked, Asking):
    """Either `state` and `questions`, or several of those under `requests`."""

    model_config = example(
        state="The parcel is nine days late.",
        questions=[{"id": "team", "question": "Which team?", "options": ["billing", "shipping"]}],
    )

    model: str | None = None
    baseline: Literal["blank", "none"] | None = None
    requests: Annotated[list[Asked], Field(min_length=1, fail_fast=True)] | None = None


class Result(TypedDict):
    id: str | int
    answers: list[dict[str, Any]]
    warnings: NotRequired[list[str]]


class Usage(TypedDict):
    questions: int
    candidate_paths: int
    input_path_tokens: int
    backbone_input_tokens: int
    shared_prefix_states: int
    shared_prefix_questions: int
    generated_tokens: int
    wall_ms: float


class EvaluateReply(TypedDict):
    api_version: Literal["agentjev.decision.v1"]
    model: str
    head: str | None
    results: list[Result]
    usage: Usage


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for()

    @router.post("/api/evaluate", dependencies=[counting_options(limits)])
    async def evaluate(body: EvaluateBody) -> EvaluateReply:
        """A distribution for each typed question about a state."""
        began = time.perf_counter()
        served = catalog.find(body.model)
        if body.requests and (body.state is not None or body.questions is not None or body.images):
            raise HTTPException(400, "requests: give either this, or state and questions")
        requests = body.requests or [body]
        asked = {
            f"requests.{index}: " if body.requests else "": About(
                request.state, request.questions, request.images or ()
            )
            for index, request in enumerate(requests)
        }
        common = body.unknown_fields(DecideTask) if body.requests else []
        ignored = [common + request.unknown_fields(DecideTask) for request in requests]
        given = {name: getattr(body, name) for name in ("baseline", *Asking.model_fields)}
        options = {name: value for name, value in given.items() if value is not None}
        decided = await decide(served, asked, limits, **options)

        found, tokens = decided.decisions, decided.tokens
        answers = [answer for made in found for answer in made["answers"]]
        results: list[Result] = []
        for index, request in enumerate(requests):
            name = str(index) if request.id is None else request.id
            results.append({"id": name, "answers": found[index]["answers"]})
            if warnings := found[index]["warnings"] + ignored[index]:
                results[-1]["warnings"] = warnings
        shared = served.scorer is not None and served.scorer.mode == "shared"
        return {
            "api_version": "agentjev.decision.v1",
            "model": served.name,
            "head": served.head_name,
            "results": results,
            "usage": {
                "questions": len(answers),
                "candidate_paths": sum(len(answer["distribution"]) for answer in answers),
                "input_path_tokens": tokens.path_tokens,
                "backbone_input_tokens": tokens.computed_tokens,
                "shared_prefix_states": len(found) if shared else 0,
                "shared_prefix_questions": len(answers) if shared else 0,
                "generated_tokens": 0,
                "wall_ms": round((time.perf_counter() - began) * 1000, 2),
            },
        }

    return router
