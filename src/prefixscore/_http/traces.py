"""The latest calls, for finding out what a client really sent."""

import itertools
import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

_PROMPT_CHARACTERS = 200
_BYTES_PER_FIELD = 1 << 15
_BYTES_IN_ALL = 1 << 23
_CLIENT_LEFT = 499  # as nginx and Serve log it
# By the end of the route. LocalAI calls all else "score", typed decisions too.
_LOCALAI_TYPES = {
    "completions": "llm",
    "rerank": "rerank",
    "tokenize": "tokenize",
    "detokenize": "tokenize",
}


@dataclass
class Call:
    route: str
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    body: dict[str, Any] = field(default_factory=dict)
    status: int = _CLIENT_LEFT
    reply: bytes = b""
    seconds: float = 0


class Traces:
    """Bounded in count, in bytes a call, and in bytes altogether."""

    def __init__(self, count: int, default_model: str) -> None:
        self._count, self._default_model = count, default_model
        self._entries: deque[bytes] = deque()
        self._bytes, self._ids = 0, itertools.count(1)

    def add(self, call: Call) -> None:
        self._entries.appendleft(to_json(self._describe(call), inf_nan_mode="null"))
        self._bytes += len(self._entries[0])
        while len(self._entries) > self._count or self._bytes > _BYTES_IN_ALL:
            self._bytes -= len(self._entries.pop())

    def clear(self) -> None:
        self._entries.clear()
        self._bytes = 0

    def as_json(self) -> bytes:
        """An array, newest first."""
        return b"[%s]" % b",".join(self._entries)

    def _describe(self, call: Call) -> dict[str, Any]:
        body, reply = call.body, json.loads(call.reply or '{"error": "the client went away"}')
        candidates = _first_of(body.get, "candidates", "questions", "requests", "documents")
        results = _first_of(reply.get, "candidates", "results", "answers", "choices")
        kept = {"candidates": _leading(candidates), "results": _leading(results)}
        model = _opening(reply.get("model") or body.get("model") or self._default_model)
        prompt = _opening(_first_of(body.get, "prompt", "state", "query", "messages", "input"))
        error = _first_of(reply.get, "error", "message")
        return {
            "time": call.time,
            "duration_ms": round(call.seconds * 1000, 3),
            "route": call.route,
            "status": call.status,
            "model": model,
            "prompt": prompt,
            "error": _opening(error["message"] if isinstance(error, dict) else error, 1000),
            **kept,
            "truncated": kept["candidates"] is not candidates or kept["results"] is not results,
            # The same again, as LocalAI's clients read it.
            "id": str(next(self._ids)),
            "timestamp": call.time,
            "duration": round(call.seconds * 1e9),
            "type": _LOCALAI_TYPES.get(call.route.rpartition("/")[2], "score"),
            "model_name": model,
            "backend": "prefixscore",
            "summary": prompt or "",
            "data": kept,
        }


def _first_of(get: Callable[[str], Any], *names: str) -> Any:
    return next((get(name) for name in names if get(name) is not None), None)


def _opening(value: Any, characters: int = _PROMPT_CHARACTERS) -> str | None:
    if value is None:
        return None
    return (value if isinstance(value, str) else to_json(value).decode())[:characters]


def _leading(value: Any) -> Any:
    """`value` itself if it is small, or else as many of its first items as fit."""
    if not isinstance(value, list | dict):
        return value if len(to_json(value)) <= _BYTES_PER_FIELD else _opening(value)
    items = value.items() if isinstance(value, dict) else value
    sizes = itertools.accumulate(len(to_json(item)) + 1 for item in items)
    for count, size in enumerate(sizes):
        if size > _BYTES_PER_FIELD:
            return type(value)(itertools.islice(items, count))
    return value
