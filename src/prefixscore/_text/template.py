"""Prompts built from columns. Values are pasted in once, so braces in the data stay text."""

import json
import re
from collections.abc import Mapping

from prefixscore._errors import RowError, UsageError

_PIECE = re.compile(r"\{\{|\}\}|\{([^{}]+)\}|[{}]")


class Template:
    """Text with `{column}` fields. `{{` and `}}` are braces; `\\n` and `\\t` are expanded."""

    def __init__(self, text: str, *, may_be_fixed: bool = False) -> None:
        self._text = expand_escapes(text)
        pieces = list(_PIECE.finditer(self._text))
        if any(len(piece[0]) == 1 for piece in pieces):
            raise UsageError("the template has a lone brace; write {{ or }} for a brace itself")
        self.columns = list(dict.fromkeys(piece[1] for piece in pieces if piece[1]))
        if not (self.columns or may_be_fixed):
            raise UsageError("the template names no column; write one in braces, such as {text}")

    def render(self, row: Mapping[str, object]) -> str:
        return _PIECE.sub(
            lambda piece: _text(row, piece[1]) if piece[1] else piece[0][0], self._text
        )


def expand_escapes(text: str) -> str:
    return text.replace("\\n", "\n").replace("\\t", "\t")


def _text(row: Mapping[str, object], column: str) -> str:
    value = row.get(column)
    if value is None:
        raise RowError(f"null field: the template needs {column!r}")
    if isinstance(value, bytes):
        raise RowError(f"bad field: {column!r} holds bytes, not text")
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
