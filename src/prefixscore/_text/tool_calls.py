"""An assistant's tool calls, from the shapes in which they are stored to those templates take."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefixscore._errors import RowError
from prefixscore._text.nested import parse_nested

Call = dict[str, Any]
"""Its `function` has a `name`, and `arguments` that are an object or JSON text."""


def parse_calls(calls: Any, cause: str) -> list[Call]:
    if isinstance(calls, str):
        calls = parse_nested(calls, cause)
    calls = [calls] if isinstance(calls, Mapping) else calls
    if not (isinstance(calls, list | tuple) and all(isinstance(c, Mapping) for c in calls)):
        raise RowError(f"{cause}: expected a name and arguments")
    return list(map(_call, calls))


def with_fields(call: Call, **fields: Any) -> Call:
    """A call that was stored without `function` has its fields in both places."""
    own = {name: value for name, value in fields.items() if name in call}
    return call | own | {"function": {**call["function"], **fields}}


def with_arguments_as(call: Call, *, text: bool) -> Call:
    """OpenAI stores them as JSON text, which a template that takes an object would encode again."""
    arguments = call["function"].get("arguments")
    if text and isinstance(arguments, Mapping):
        return with_fields(call, arguments=json.dumps(arguments, ensure_ascii=False, default=str))
    if not text and isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            return with_fields(call, arguments=json.loads(arguments.strip() or "{}", strict=False))
    return call


def _call(stored: Mapping[str, Any]) -> Call:
    if isinstance(stored.get("function"), Mapping):
        return dict(stored)
    function = {name: stored[name] for name in ("name", "arguments") if name in stored}
    return {"type": "function", **stored, "function": function}
