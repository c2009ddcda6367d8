"""An error in the shape that each family of clients reads. A router names its family as a tag."""

import re
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from fastapi import APIRouter, HTTPException, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel
from starlette.exceptions import HTTPException as AnyHTTPException
from starlette.types import Scope

from prefixscore._options import flag
from prefixscore.tasks import ScoreTask


class Error(BaseModel):
    error: str


class OpenAIFault(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class OpenAIError(BaseModel):
    error: OpenAIFault


class CohereError(BaseModel):
    message: str


_SHAPES: Mapping[str, type[BaseModel]] = {"openai": OpenAIError, "cohere": CohereError}
_OPENAI_CODES = {401: "invalid_api_key", 404: "model_not_found", 429: "rate_limit_exceeded"}
# A task's messages name its options as flags. Over HTTP they are fields.
_FIELDS = {flag(option.name): option.name for option in fields(ScoreTask)}
_FIELDS["--chat-option"] = "chat_options"
_FIELDS |= {"--image-column": "images"} | {n: n for n in ("--max-images", "--max-megapixels")}


def router_for(family: str | None = None) -> APIRouter:
    shape = {"model": _SHAPES.get(family or "", Error)}
    return APIRouter(tags=[family] if family else [], responses={"4XX": shape, 503: shape})


def route_of(scope: Scope) -> str:
    return scope["path"].removeprefix(scope.get("root_path", "")) or "/"


def error_response(error: AnyHTTPException, scope: Scope) -> JSONResponse:
    family, status = scope["app"].state.families.get(route_of(scope)), error.status_code
    body: dict[str, Any] = {"message" if family == "cohere" else "error": error.detail}
    if family == "openai":
        field = error.detail.partition(":")[0]
        body["error"] = {
            "message": error.detail,
            "type": "invalid_request_error" if status < 500 else "server_error",
            "param": None if " " in field or status >= 500 else field,
            "code": _OPENAI_CODES.get(status),
        }
    # These clients' class for a bad request is the one for 400.
    return JSONResponse(body, 400 if family and status == 422 else status, error.headers)


async def refuse(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        error = HTTPException(422, "; ".join(map(_fault, error.errors()[:3])))
    if not isinstance(error, AnyHTTPException):
        message = re.sub(r"--[a-z-]+", lambda found: _FIELDS.get(found[0], found[0]), str(error))
        error = HTTPException(400, message)
    return error_response(error, request.scope)


def _fault(fault: Mapping[str, Any]) -> str:
    field = ".".join(map(str, fault["loc"][1:]))[:200] or "body"
    unknown = fault["type"] == "extra_forbidden"
    return f"{field}: {'this parameter is not supported' if unknown else fault['msg']}"
