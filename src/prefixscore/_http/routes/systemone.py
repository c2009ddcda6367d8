"""POST /v1/systemone: typed decisions in the shape of typesafe-sdk."""

from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter
from pydantic import BaseModel, Field, SkipValidation
from typing_extensions import TypedDict

from prefixscore._errors import RowError
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Lenient, example
from prefixscore._http.routes.decisions import About, Content, confidence, counting_options, decide
from prefixscore.tasks import DecideTask
from prefixscore.tasks._decide.questions import Answer

# For each of the SDK's types: ours, our name for its criteria, and what to ask if it asks nothing.
_TYPES = {
    "noul": ("boolean", "criteria", "Which of these holds?"),
    "choice": ("choice", "options", "Which option fits best?"),
    "score": ("score", "levels", "Which level fits best?"),
}


class NamedQuestion(BaseModel):
    type: Literal["noul", "choice", "score"]
    instructions: Content | None = None
    criteria: SkipValidation[dict[str, Content | None] | list[Content] | None] = None


class Asset(BaseModel):
    """The SDK sends each as a part of a multipart body, which the gateway has put here."""

    type: Literal["image"] | None = None
    data_base64: str = ""


class SystemOneBody(Lenient):
    model_config = example(
        state="I was charged twice.",
        questions={"billing": {"type": "noul", "instructions": "Is this about billing?"}},
    )

    model: str | None = None
    state: Content
    questions: Annotated[dict[str, NamedQuestion], Field(min_length=1, fail_fast=True)]
    assets: dict[Annotated[str, Field(min_length=1)], Asset] | None = Field(
        None, description="Images, by the placeholders that stand for them in the text."
    )


class SystemOneReply(TypedDict):
    model: str
    answers: dict[str, dict[str, Any]]
    usage: dict[str, int]
    warnings: NotRequired[list[str]]


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for()

    @router.post("/v1/systemone", dependencies=[counting_options(limits)])
    async def system_one(body: SystemOneBody) -> SystemOneReply:
        """The decisions of /api/evaluate, for the typesafe-sdk package."""
        served, ignored = catalog.find(body.model), body.unknown_fields(DecideTask)
        questions = [_our_question(name, asked) for name, asked in body.questions.items()]
        assets = body.assets or {}
        images = [f"data:;base64,{asset.data_base64}" for asset in assets.values()]
        decided = await decide(
            served, {"": About(body.state, questions, images, [*assets])}, limits
        )
        [made] = decided.decisions
        reply: SystemOneReply = {
            "model": served.name,
            "answers": {
                a["id"]: _their_answer(a, body.questions[a["id"]]) for a in made["answers"]
            },
            "usage": {"input_tokens": decided.input_tokens, "output_tokens": 0},
        }
        if warnings := made["warnings"] + ignored:
            reply["warnings"] = warnings
        return reply

    return router


def _our_question(name: str, asked: NamedQuestion) -> dict[str, Any]:
    kind, field, usual = _TYPES[asked.type]
    criteria = asked.criteria
    if not criteria and (kind != "boolean" or asked.instructions is None):
        needed = "'instructions' or 'criteria'" if kind == "boolean" else "'criteria'"
        raise RowError(f"bad question: question {name!r:.60}: a {asked.type} needs {needed}")
    if kind == "choice" and isinstance(criteria, dict):
        criteria = {key: key if value is None else value for key, value in criteria.items()}
    text = usual if asked.instructions is None else asked.instructions
    return {"id": name, "type": kind, "question": text, field: criteria}


def _their_answer(answer: Answer, asked: NamedQuestion) -> dict[str, Any]:
    if asked.type == "noul":
        return {"type": "noul", "noul": answer["probability"]}
    distribution = answer["distribution"]
    sureness = confidence(asked.type, list(distribution.values()))
    common = {"confidence": sureness, "probabilities": distribution}
    if asked.type == "choice":
        return {"type": "choice", "choice": answer["value"], **common}
    legend = dict(zip(distribution, asked.criteria or (), strict=True))
    return {"type": "score", "score": answer["score"], "legend": legend, **common}
