"""Prompts built from columns. Values are pasted in once, so braces in the data stay text."""

import json
import re
from collections.abc import Mapping
from mimetypes import guess_type

from prefixscore._errors import RowError, UsageError

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")
# A data: URL, or bytes as Python prints them into a CSV cell, alone or as `datasets` holds them.
_WRITTEN_BYTES = re.compile(
    r"data:[\w.+/-]*(;[\w=.-]+)*;base64,[\w+/=\s-]*\Z"
    r"""|(\[?\{'bytes': )?b['"].{0,16}\\x[0-9a-f]{2}"""
)


class Template:
    """Text with `{column}` fields, in which `{{` and `}}` are braces."""

    def __init__(self, text: str, *, may_be_fixed: bool = False) -> None:
        self._text = text
        pieces = list(_PIECE.finditer(self._text))
        if any(len(piece[0]) == 1 for piece in pieces):
            raise UsageError("the template has a lone brace; write {{ or }} for a brace itself")
        self.columns = list(dict.fromkeys(piece[1] for piece in pieces if piece[1]))
        if text and not (self.columns or may_be_fixed):
            raise UsageError("the template names no column; write one in braces, such as {text}")

    def render(self, row: Mapping[str, object]) -> str:
        return _PIECE.sub(
            lambda piece: _text(row, piece[1]) if piece[1] else piece[0][0], self._text
        )


def is_media(value: object) -> bool:
    """Whether a cell holds an image, a sound or other bytes, at any depth."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, str):
            if _WRITTEN_BYTES.match(value):
                return True
        elif isinstance(value, bytes | bytearray) or hasattr(value, "getpixel"):
            return True
        elif isinstance(value, Mapping | list | tuple) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, Mapping) and _is_media_file(value):
                return True
            waiting += value.values() if isinstance(value, Mapping) else value
    return False


def _is_media_file(cell: Mapping[object, object]) -> bool:
    """`datasets` may store only a path, and a struct's null `bytes` is not read."""
    kind = cell.keys() <= {"bytes", "path"} and guess_type(str(cell.get("path")))[0]
    return str(kind).startswith(("image/", "audio/", "video/"))


def _text(row: Mapping[str, object], column: str) -> str:
    value = row.get(column)
    if value is None:
        raise RowError(f"null field: the template needs {column!r}")
    if is_media(value):
        raise RowError(f"bad field: {column!r} holds an image or other bytes, not text")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
