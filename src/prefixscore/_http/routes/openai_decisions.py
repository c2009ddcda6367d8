"""POST /v1/decisions: typed decisions in the shape that the openai package sends and reads."""

import uuid
from typing import Annotated, Any, Literal, NotRequired

from fastapi import APIRouter, HTTPException
from pydantic import Field
from pydantic_core import to_json
from typing_extensions import TypedDict

from prefixscore._http import sizes
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Body, Strict, example
from prefixscore._http.routes.decisions import About, confidence, counting_options, decide
from prefixscore.tasks._decide.questions import Answer

Parts = str | list[dict[str, Any]]


class Choice(Strict):
    value: str | bool
    description: str | None = None


class Level(Strict):
    label: str
    description: str | None = None


class TypedQuestion(Strict):
    type: Literal["predicate", "choice", "score"]
    instructions: Parts
    name: str | None = None
    choices: list[Choice] = Field([])
    levels: list[Level] = Field([])


class DecisionsBody(Body):
    model_config = example(
        input="I was charged twice.",
        questions=[{"type": "predicate", "instructions": "Is this about billing?"}],
    )

    input: Parts
    questions: Annotated[list[TypedQuestion], Field(min_length=1, fail_fast=True)]
    # These say only how OpenAI would cache or attribute the call.
    prompt_cache_key: str | None = None
    prompt_cache_options: dict[str, Any] | None = None
    safety_identifier: str | None = None


class DecisionsReply(TypedDict):
    model: str
    answers: list[dict[str, Any]]
    usage: dict[str, Any]
    warnings: NotRequired[list[str]]


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for("openai")

    @router.post("/v1/decisions", dependencies=[counting_options(limits)])
    async def decisions(body: DecisionsBody) -> DecisionsReply:
        """The decisions of /api/evaluate, for the openai package."""
        served = catalog.find(body.model)
        images: dict[str, Any] = {}
        questions = [
            _our_question(number, asked, images) for number, asked in enumerate(body.questions)
        ]
        if isinstance(body.input, list):
            sizes.check_messages("input", body.input, limits)
        state = _state(body.input, images)
        about = About(state, questions, [*images.values()], [*images])
        decided = await decide(served, {"": about}, limits)
        [made], given = decided.decisions, decided.input_tokens
        reply: DecisionsReply = {
            "model": served.name,
            "answers": list(map(_their_answer, made["answers"], body.questions)),
            "usage": {
                "input_tokens": given,
                "input_tokens_details": {
                    "cached_tokens": min(decided.tokens.cached_tokens, given),
                    "cache_write_tokens": 0,
                },
                "output_tokens": 0,
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": given,
            },
        }
        if made["warnings"]:
            reply["warnings"] = made["warnings"]
        return reply

    return router


def _state(given: Parts, images: dict[str, Any]) -> object:
    """A lone message from the user is its text. Any other list is shown to the model as JSON."""
    if isinstance(given, str):
        return given
    items = [
        {
            key: _text(v, f"input.{n}", images) if key in ("content", "output") else v
            for key, v in item.items()
        }
        for n, item in enumerate(given)
    ]
    return items[0].get("content") if [item.get("role") for item in items] == ["user"] else items


def _text(parts: object, place: str, images: dict[str, Any]) -> object:
    """An image goes into `images`, under a placeholder that stands for it in the text."""
    if not isinstance(parts, list):
        return parts
    texts = []
    for part in (part if isinstance(part, dict) else {} for part in parts):
        if part.get("type") == "input_image":
            texts.append(uuid.uuid4().hex)
            images[texts[-1]] = str(part.get("image_url"))
            continue
        text = (
            to_json(part["data"]).decode()
            if "data" in part
            else part.get("text", part.get("refusal"))
        )
        if not isinstance(text, str):
            raise HTTPException(
                400,
                f"{place}: a part of type {part.get('type')!r:.40} is neither text nor an image",
            )
        texts.append(text)
    return "\n".join(texts)


def _our_question(number: int, asked: TypedQuestion, images: dict[str, Any]) -> dict[str, Any]:
    return {
        "type": "boolean" if asked.type == "predicate" else asked.type,
        "question": _text(asked.instructions, f"questions.{number}.instructions", images),
        "options": [c.description or _spelt(c.value) for c in asked.choices],
        "levels": [level.description or level.label for level in asked.levels],
    }


def _spelt(value: str | bool) -> str:
    return value if isinstance(value, str) else str(value).upper()


def _their_answer(answer: Answer, asked: TypedQuestion) -> dict[str, Any]:
    common, shares = {"type": asked.type, "name": asked.name}, [*answer["distribution"].values()]
    if asked.type == "predicate":
        return common | {"probability": answer["probability"]}
    own: dict[str, Any]
    if asked.type == "choice":
        entries: list[dict[str, Any]] = [{"value": choice.value} for choice in asked.choices]
        own = {"choice": asked.choices[int(answer["value"])].value}
    else:
        entries = [{"value": n, "label": level.label} for n, level in enumerate(asked.levels)]
        own = {"score": answer["score"]}
    listed = [entry | {"probability": share} for entry, share in zip(entries, shares, strict=True)]
    return common | own | {"confidence": confidence(asked.type, shares), "probabilities": listed}
