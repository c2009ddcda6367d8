"""Puts the application together."""

from dataclasses import asdict
from importlib import metadata, resources
from typing import Any

from fastapi import APIRouter, FastAPI, HTTPException, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException as AnyHTTPException

from prefixscore._errors import RowError
from prefixscore._http.gateway import Gateway, error_response
from prefixscore._http.metrics import Metrics
from prefixscore._http.models import Catalog
from prefixscore._http.options import Endpoint
from prefixscore._http.routes import evaluate, score, systemone
from prefixscore._http.traces import Traces

_PAGE_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:; frame-ancestors 'none'"
)


class Error(BaseModel):
    error: str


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
        responses={"4XX": {"model": Error}, 503: {"model": Error}},
        exception_handlers=dict.fromkeys(
            (AnyHTTPException, RequestValidationError, RowError), _refuse
        ),
    )
    for module in (score, evaluate, systemone):
        app.include_router(module.routes(catalog, endpoint.limits))
    app.include_router(_own_routes(endpoint, catalog, traces))
    app.add_middleware(Gateway, endpoint, traces, metrics)
    return app


def _own_routes(endpoint: Endpoint, catalog: Catalog, traces: Traces | None) -> APIRouter:
    router = APIRouter()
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

    @router.get("/api/backend-traces", response_model=list[dict[str, Any]])
    async def backend_traces() -> Response:
        """This replica's latest calls, newest first."""
        return Response(kept().as_json(), media_type="application/json")

    @router.post("/api/backend-traces/clear", status_code=204)
    async def clear_backend_traces() -> None:
        """Forget them."""
        kept().clear()

    return router


async def _refuse(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        faults = (
            f"{'.'.join(map(str, fault['loc'][1:])) or 'body'}: {fault['msg']}"
            for fault in error.errors()[:3]
        )
        error = HTTPException(422, "; ".join(faults))
    refusal = error if isinstance(error, AnyHTTPException) else HTTPException(400, str(error))
    return error_response(refusal)
