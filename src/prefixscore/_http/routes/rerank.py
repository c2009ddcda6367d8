"""The rerank routes, in one shape that Cohere's, Jina's and vLLM's clients all send and read."""

import uuid
from dataclasses import asdict
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Request
from pydantic import Field
from typing_extensions import TypedDict

from prefixscore._errors import or_raise
from prefixscore._http import sizes
from prefixscore._http.batcher import Job
from prefixscore._http.errors import route_of, router_for
from prefixscore._http.models import Catalog
from prefixscore._http.options import RequestLimits
from prefixscore._http.routes.bodies import Body, example
from prefixscore._http.scorer import ServedScorer
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks import RerankTask
from prefixscore.tasks._rerank.cross_encoder import sigmoid

Most = Annotated[int, Field(ge=0, description="0 sets no limit.")]
Documents = Annotated[list[str | dict[str, Any]], Field(min_length=1, fail_fast=True)]


class RerankBody(Body):
    model_config = example(query="Italy's capital", documents=["Rome", "Oslo"])

    query: str
    documents: Documents | str
    instruction: str | None = None
    top_n: Most | None = None
    rank_fields: Annotated[list[str], Field(max_length=64)] | None = None
    return_documents: bool | None = Field(None, description="By default, on all routes but /v2.")
    max_tokens_per_query: Most | None = None
    max_tokens_per_doc: Most | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(
        None, description="Cut each document until its whole prompt fits. -1 is the context."
    )
    # These change no score.
    request_id: str | None = None
    priority: int | None = None
    user: str | None = None


class RerankReply(TypedDict):
    id: str
    model: str
    results: list[dict[str, Any]]
    meta: dict[str, Any]
    usage: dict[str, int]


def routes(catalog: Catalog, limits: RequestLimits) -> APIRouter:
    router = router_for("cohere")

    @router.post("/rerank")
    @router.post("/v1/rerank")
    @router.post("/v2/rerank")
    async def rerank(body: RerankBody, call: Request) -> RerankReply:
        """The documents in the order of their relevance to the query."""
        served = catalog.find(body.model)
        given = [body.documents] if isinstance(body.documents, str) else body.documents
        sizes.check_count("documents", len(given), limits)
        whole = [_text(number, one, body.rank_fields) for number, one in enumerate(given)]
        before = len(body.query) + len(body.instruction or "")
        sizes.check_characters("documents", before * len(whole) + sum(map(len, whole)), limits)
        jobs, warnings = list[Job](), list[str]()

        def prepare(scorer: ServedScorer) -> list[Job]:
            query = _first_tokens(scorer.tokenizer, body.query, body.max_tokens_per_query)
            texts = [_first_tokens(scorer.tokenizer, t, body.max_tokens_per_doc) for t in whole]
            if query != body.query:
                warnings.append("max_tokens_per_query: it cut the query")
            if cut := [str(number) for number, text in enumerate(texts) if text != whole[number]]:
                warnings.append(f"max_tokens_per_doc: it cut document {', '.join(cut)}")
            request = or_raise(*scorer.prepare(_task(body), [{"query": query, "documents": texts}]))
            jobs.append(Job(RerankTask(), request, request.fans))
            return jobs

        [found], usage = await served.answer(prepare)
        best = found["ranking"][: body.top_n or None]
        # An encoder's clients have thresholds from sentence-transformers. Others expect 0 to 1.
        relevance = found["relevance"] if served.is_encoder else sigmoid(found["logits"]).tolist()
        results = [{"index": n, "relevance_score": relevance[n]} for n in best]
        by_default = body.return_documents is None and route_of(call.scope) != "/v2/rerank"
        for result in results if body.return_documents or by_default else ():
            document, text = given[result["index"]], whole[result["index"]]
            result["document"] = {"text": text} | (document if isinstance(document, dict) else {})
        tokens = sum(fan.longest for fan in jobs[0].fans)
        return {
            "id": body.request_id or str(uuid.uuid4()),
            "model": served.name,
            "results": results,
            "meta": {
                "tokens": {"input_tokens": tokens},
                "warnings": [*warnings, *found["warnings"]],
            },
            "usage": {"prompt_tokens": tokens, "total_tokens": tokens, **asdict(usage)},
        }

    return router


def _task(body: RerankBody) -> RerankTask:
    most = body.truncate_prompt_tokens
    return RerankTask(
        instruction=body.instruction,
        truncate="right" if most or body.max_tokens_per_doc else None,
        max_length=most if most and most > 0 else None,
    )


def _text(number: int, document: str | dict[str, Any], fields: list[str] | None) -> str:
    if isinstance(document, str):
        return document
    names = list(dict.fromkeys(fields or ["text"]))
    if missing := [name for name in names if not isinstance(document.get(name), str)]:
        raise HTTPException(400, f"documents.{number}: it has no text under {missing[0]!r:.60}")
    return (
        document[names[0]] if len(names) == 1 else "\n".join(f"{n}: {document[n]}" for n in names)
    )


def _first_tokens(tokenizer: Tokenizer, text: str, most: int | None) -> str:
    if not most:
        return text
    text = text[: (tokenizer.excess(text, most) or [None])[0]]
    excess = len(*tokenizer.encode([text])) - most
    return tokenizer.without_last(text, excess) if excess > 0 else text
