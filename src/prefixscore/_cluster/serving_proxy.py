"""Runs in Serve's proxy, which would pour a body of any size into a replica that refuses it."""

import os

from starlette.middleware import Middleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_LIMIT_VARIABLE = "_PREFIXSCORE_BODY_BYTES"


def environment(body_bytes: int) -> dict[str, str]:
    """The variables that make a proxy call `middlewares`."""
    return {
        "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{__name__}.{middlewares.__name__}",
        _LIMIT_VARIABLE: str(body_bytes),
    }


def middlewares() -> list[Middleware]:
    return [Middleware(_dropping_excess, int(os.environ[_LIMIT_VARIABLE]))]


def _dropping_excess(app: ASGIApp, limit: int) -> ASGIApp:
    """Hands on just enough of a large body for the replica to see that it is too large."""

    async def call(scope: Scope, receive: Receive, send: Send) -> None:
        handed_on = 0

        async def limited() -> Message:
            nonlocal handed_on
            message = await receive()
            while handed_on > limit and message["type"] == "http.request":
                message = await receive()
            handed_on += len(message.get("body", b""))
            return message

        await app(scope, limited, send)

    return call
