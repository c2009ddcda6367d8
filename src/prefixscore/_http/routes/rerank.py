"""POST /v1/rerank and /v2/rerank, in the shape that the cohere package sends and reads."""

import uuid
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException
from pydantic import BaseModel, ConfigDict, Field
from typing_extensions import TypedDict

from prefixscore._errors import or_raise
from prefixscore._http import guards
from prefixscore._http.batcher import Job
from prefixscore._http.errors import router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import Limits
from prefixscore._scorer import Scorer
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks import RerankTask

Positive = Annotated[int, Field(ge=1)]


class RerankBody(BaseModel):
    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        json_schema_extra={
            "examples": [{"query": "Italy's capital", "documents": ["Rome", "Oslo"]}]
        },
    )

    model: str | None = None
    query: str
    documents: Annotated[list[str | dict[str, Any]], Field(min_length=1, fail_fast=True)]
    top_n: Positive | None = None
    rank_fields: Annotated[list[str], Field(max_length=64)] | None = None
    return_documents: bool | None = None
    max_tokens_per_doc: Positive | None = Field(None, description="Without it, none is cut.")
    priority: int | None = Field(None, description="It changes nothing.")


class RerankReply(TypedDict):
    id: str
    results: list[dict[str, Any]]
    meta: dict[str, Any]
    usage: dict[str, int]


def routes(catalog: Catalog, limits: Limits) -> APIRouter:
    router = router_for("cohere")

    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank(body: RerankBody) -> RerankReply:
        """The documents in the order of their relevance to the query."""
        served, most = catalog.find(body.model), body.max_tokens_per_doc
        whole = [_text(number, one, body.rank_fields) for number, one in enumerate(body.documents)]
        characters = len(body.query) * len(whole) + sum(map(len, whole))
        guards.check_paths("documents", len(whole), characters, limits)
        tokenizer, cut = await served.tokenizer(), list[str]()

        def prepare(scorer: Scorer) -> list[Job]:
            texts = [_first_tokens(tokenizer, text, most) for text in whole] if most else whole
            cut.extend(str(n) for n, text in enumerate(texts) if text != whole[n])
            task = RerankTask(truncate="right" if most else None)
            request = or_raise(*scorer.prepare(task, [{"query": body.query, "documents": texts}]))
            return [Job(RerankTask(), request, request.fans)]

        [found], usage = await served.answer(prepare)
        results = [{"index": n, "relevance_score": found["relevance"][n]} for n in found["ranking"]]
        for result in results if body.return_documents else ():
            given = body.documents[result["index"]]
            result["document"] = {"text": whole[result["index"]]} | (
                given if isinstance(given, dict) else {}
            )
        warnings = [f"max_tokens_per_doc: it cut document {', '.join(cut)}"] * bool(cut)
        return {
            "id": str(uuid.uuid4()),
            "results": results[: body.top_n],
            "meta": {
                "tokens": {"input_tokens": usage.path_tokens},
                "warnings": [*warnings, *found["warnings"]],
            },
            "usage": asdict(usage),
        }

    return router


def _text(number: int, document: str | dict[str, Any], fields: list[str] | None) -> str:
    if isinstance(document, str):
        return document
    names = list(dict.fromkeys(fields or ["text"]))
    if missing := [name for name in names if not isinstance(document.get(name), str)]:
        raise HTTPException(400, f"documents.{number}: it has no text under {missing[0]!r:.60}")
    return (
        document[names[0]] if len(names) == 1 else "\n".join(f"{n}: {document[n]}" for n in names)
    )


def _first_tokens(tokenizer: Tokenizer, text: str, most: int) -> str:
    text = text[: (tokenizer.excess(text, most) or [None])[0]]
    excess = len(*tokenizer.encode([text])) - most
    return tokenizer.without_last(text, excess) if excess > 0 else text
