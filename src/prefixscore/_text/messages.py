"""Chat messages, from the shapes in which datasets store them."""

import re
from collections.abc import Mapping
from typing import Any

from prefixscore._errors import RowError
from prefixscore._text.nested import parse_nested

Message = dict[str, Any]
"""It has a `role`, and a `content` that is text or a list of texts. Other keys are as given."""

_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
_WRITTEN_OUT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")
_TEXT_PARTS = ("text", "input_text", "output_text")


def holds_messages(value: object) -> bool:
    """Whether a cell is meant as messages, nested or written out, and not as plain text."""
    if isinstance(value, str):
        return _WRITTEN_OUT.match(value) is not None
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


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
    content = fields.pop("content", fields.pop("value", "" if "tool_calls" in fields else None))
    if not (isinstance(fields.get("role"), str) and isinstance(content, str | list | tuple)):
        raise RowError(f"bad prompt: message {number} needs a role, and text as its content")
    if (role := fields["role"].strip().lower()) in ("system", "user", "assistant"):
        fields["role"] = role  # or else an "Assistant" turn would go unlabelled
    if not isinstance(content, str):
        content = [_part_text(part, number) for part in content]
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
