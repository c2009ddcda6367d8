"""Puts the application together."""

from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata, resources
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException as AnyHTTPException

from prefixscore._errors import RowError, UsageError
from prefixscore._http.errors import refuse, router_for
from prefixscore._http.gateway import Gateway
from prefixscore._http.metrics import Metrics
from prefixscore._http.models import DEFAULT_ALIAS, Catalog
from prefixscore._http.options import Endpoint
from prefixscore._http.routes import (
    completions,
    evaluate,
    openai_decisions,
    rerank,
    score,
    systemone,
    tokens,
)
from prefixscore._http.traces import Traces

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


def build_app(endpoint: Endpoint, metrics: Metrics | None = None) -> FastAPI:
    """Loads and warms up the first model, or raises `UsageError`."""
    metrics = metrics or Metrics()
    catalog = Catalog(endpoint, metrics)
    options = endpoint.options
    traces = Traces(options.max_traces, catalog.find(None).name) if options.trace else None

    app = FastAPI(
        title="prefixscore",
        version=metadata.version("prefixscore"),
        docs_url=None,  # both pages load their scripts from a CDN
        redoc_url=None,
        exception_handlers=dict.fromkeys(
            (AnyHTTPException, RequestValidationError, RowError, UsageError), refuse
        ),
    )
    modules = score, evaluate, systemone, completions, openai_decisions, tokens, rerank
    routers = [module.routes(catalog, endpoint.limits) for module in modules]
    app.state.first_model, app.state.families = catalog.models[0], {}
    for router in (*routers, _own_routes(endpoint, catalog, traces)):
        app.include_router(router)
        for route in router.routes if router.tags else ():
            app.state.families[route.path] = router.tags[0]  # type: ignore[union-attr]
    app.add_middleware(Gateway, endpoint, traces, metrics)
    return app


def _own_routes(endpoint: Endpoint, catalog: Catalog, traces: Traces | None) -> APIRouter:
    router = router_for()
    started = datetime.now(UTC)
    page = resources.files(__package__).joinpath("playground.html").read_text("utf-8")

    def kept() -> Traces:
        if traces is None:
            raise HTTPException(404, "no traces are kept: start the server with --trace")
        return traces

    @router.get("/", include_in_schema=False)
    async def playground() -> HTMLResponse:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @router.get("/health")
    async def health() -> dict[str, str]:
        """Answers once the first model is ready, even while it is busy."""
        return {"status": "ok"}

    @router.get("/api/info")
    async def info() -> dict[str, Any]:
        """The models, the first being the default, and the limits."""
        return {
            "version": metadata.version("prefixscore"),
            "models": [served.describe() for served in catalog.models],
            "limits": asdict(endpoint.limits),
            "trace": traces is not None,
        }

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        """The names that `model` accepts: `data` for openai, and `models` for typesafe-sdk."""
        described = {served.name: "Served by prefixscore." for served in catalog.models}
        described.setdefault(DEFAULT_ALIAS, f"Another name for {catalog.models[0].name}.")
        common = {"object": "model", "created": int(started.timestamp()), "owned_by": "prefixscore"}
        return {
            "object": "list",
            "data": [{"id": served.name, **common} for served in catalog.models],
            "models": [
                {"name": name, "description": text, "release_date": started.date().isoformat()}
                for name, text in described.items()
            ],
        }

    @router.get("/api/backend-traces", response_model=list[dict[str, Any]])
    async def backend_traces() -> Response:
        """This replica's latest calls, newest first."""
        return Response(kept().as_json(), media_type="application/json")

    @router.post("/api/backend-traces/clear", status_code=204)
    async def clear_backend_traces() -> None:
        """Forget them."""
        kept().clear()

    return router
