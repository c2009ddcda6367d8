"""The way in for every request: guard it, queue it, and record how it ended."""

import logging
import time
from typing import Any

from fastapi import HTTPException, Request
from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect
from starlette.routing import Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prefixscore._errors import first_line
from prefixscore._http import guards, multipart, threads
from prefixscore._http.errors import error_response, route_of
from prefixscore._http.metrics import Metrics
from prefixscore._http.options import Endpoint
from prefixscore._http.traces import Call, Traces

_log = logging.getLogger(__name__)
_KEYLESS_ROUTES = ("/", "/health")
_NOT_CALLS = ("/api/backend-traces/clear",)  # it reads no body, and must leave no trace


class Gateway:
    """ASGI middleware. A request with a body, to any declared route, is a call.

    So a new route gets the limits, the metrics and the traces with no more said.
    """

    def __init__(
        self, app: ASGIApp, endpoint: Endpoint, traces: Traces | None, metrics: Metrics
    ) -> None:
        self._app = app
        self._limits, self._key = endpoint.limits, endpoint.api_key
        self._traces, self._metrics = traces, metrics
        self._unanswered = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        request = Request(scope, receive)
        route = route_of(scope)
        try:
            if route not in _KEYLESS_ROUTES:
                guards.check_key(request, self._key)
        except HTTPException as error:
            return await error_response(error, scope)(scope, receive, send)
        if route not in _NOT_CALLS and _is_call(scope):
            return await self._record(Call(route), request, send)
        return await self._app(scope, receive, send)

    async def _record(self, call: Call, request: Request, send: Send) -> None:
        async def send_and_keep(message: Message) -> None:
            call.status = message.get("status", call.status)
            call.reply += message.get("body", b"")
            await send(message)

        began = time.perf_counter()
        refusal = None
        try:
            try:
                await self._admit(call, request, send_and_keep)
            except HTTPException as error:
                refusal = error
            except ClientDisconnect:
                pass
            except Exception as error:
                _log.exception("A call to %s failed", call.route)
                refusal = HTTPException(500, f"{type(error).__name__}: {first_line(error)}")
            if refusal:
                response = error_response(refusal, request.scope)
                await response(request.scope, request.receive, send_and_keep)
        finally:  # Serve cancels a request whose client has gone
            call.seconds = time.perf_counter() - began
            self._metrics.call_ended(call.route, call.status, call.seconds)
            if self._traces:
                self._traces.add(call)

    async def _admit(self, call: Call, request: Request, send: Send) -> None:
        body = await guards.read_body(request, self._limits)
        if self._unanswered >= self._limits.max_queue:
            message = f"the queue is full: {self._unanswered} requests are waiting (--max-queue)"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self._unanswered += 1
        threads.body_bytes.set(len(body))
        try:
            if (kind := request.headers.get("content-type", "")).lower().startswith("multipart/"):
                body = await threads.in_thread(multipart.as_json, body, kind, self._limits)
            call.body = await threads.in_thread(guards.parse_body, body, self._limits)
            await self._app(*_replayed(request, body), send)
        finally:
            self._unanswered -= 1


def _is_call(scope: Scope) -> bool:
    if scope["method"] not in ("POST", "PUT", "PATCH"):
        return False
    return any(route.matches(dict(scope))[0] is Match.FULL for route in scope["app"].routes)


def _replayed(request: Request, body: bytes) -> tuple[Scope, Receive]:
    """The request again, for the routes to read: as JSON, whatever the client called it."""
    scope: dict[str, Any] = dict(request.scope)
    MutableHeaders(scope=scope)["content-type"] = "application/json"
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def receive() -> Message:
        return unread.pop() if unread else await request.receive()

    return scope, receive
