"""Chat messages, from the shapes in which datasets store them."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from prefixscore._errors import RowError
from prefixscore._text.nested import parse_nested
from prefixscore._text.tool_calls import parse_calls

Message = dict[str, Any]
"""It has a `role`, and a `content` that is text or a list of texts. Other keys are as given."""

_SHAREGPT_ROLES = {"human": "user", "observation": "tool"}
_SHAREGPT_ROLES |= dict.fromkeys(["gpt", "chatgpt", "bing", "bard", "model"], "assistant")
_KEY = r"""["'](?:{})["']\s*:"""
_FIRST_KEY = _KEY.format("role|content|from|value")
_WRITTEN_OUT = re.compile(
    rf"\s*\[\s*\{{\s*(?:{_FIRST_KEY}|(?=.*?{_KEY.format('role')}).*?{_KEY.format('content')})",
    re.DOTALL,
)
_TEXT_PARTS = ("text", "input_text", "output_text")


def holds_messages(value: object) -> bool:
    """Whether a cell is meant as messages, nested or written out, and not as plain text."""
    if isinstance(value, str):
        return _WRITTEN_OUT.match(value) is not None
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def lone_message(value: object) -> Message | None:
    """The message in a cell that holds one and no list, as ShareGPT's chosen reply does."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        with suppress(RowError):
            found = _message(parse_nested(value, ""), 0)
            return found if found["role"] == "assistant" else None  # or else it is a reply in JSON
    return _message(value, 0) if isinstance(value, Mapping) else None


def parse_messages(value: Any) -> list[Message]:
    """Plain text is one message from the user."""
    if isinstance(value, str):
        if not holds_messages(value):
            return [{"role": "user", "content": value}]
        value = parse_nested(value, "bad messages")
    if not holds_messages(value):
        raise RowError("bad prompt: expected text, or messages with a role and a content")
    return [_message(item, number) for number, item in enumerate(value)]


def text_of(message: Message) -> str:
    return "".join(content) if isinstance(content := message["content"], list) else content


def _message(item: object, number: int) -> Message:
    fields = {k: v for k, v in item.items() if v is not None} if isinstance(item, Mapping) else {}
    if "role" not in fields and isinstance(speaker := fields.pop("from", None), str):
        fields["role"] = _SHAREGPT_ROLES.get(speaker.strip().lower(), speaker)
    calls = fields.pop("tool_calls", fields.pop("function_call", None))
    content = fields.pop("content", fields.pop("value", None if calls is None else ""))
    if not (isinstance(fields.get("role"), str) and isinstance(content, str | list | tuple)):
        raise RowError(f"bad prompt: message {number} needs a role, and text as its content")
    if (role := fields["role"].strip().lower()) in ("system", "user", "assistant"):
        fields["role"] = role  # or else an "Assistant" turn would go unlabelled
    elif role == "function_call":  # ShareGPT's
        fields["role"], calls, content = "assistant", content, ""
    if not isinstance(content, str):
        content = [_part_text(part, number) for part in content]
    if calls and (calls := parse_calls(calls, f"bad tool call in message {number}")):
        fields["tool_calls"] = calls
    return fields | {"content": content}


def _part_text(part: Any, number: int) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type") or next(iter(part), "text")
        if kind not in _TEXT_PARTS:
            raise RowError(f"not text: message {number} has a part of type {kind!r:.40}")
        part = part.get("text")
    if not isinstance(part, str):
        raise RowError(f"bad prompt: a part of message {number} has no text")
    return part
