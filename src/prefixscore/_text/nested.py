"""Lists and objects that are written out in a cell of text.

`to_csv` in pandas and `datasets` stores what NumPy prints: `['a' 'b']`, or `array([1, 2])` inside
an object. Python's own parser would refuse the second, and join the first into one string.
"""

import ast
import json
import math
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from prefixscore._errors import RowError

_TOKEN = re.compile(
    r"""(?P<text>[bu]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"))(?!['"])
    |(?P<number>[-+]?(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?)(?![\w.+-])
    |(?P<wrapper>array|list|np\.\w+)\(
    |(?P<keyword>\w++)=
    |\w+|\.\.\.|\S""",
    re.VERBOSE | re.DOTALL,
)
_CONSTANTS = {"None": None, "True": True, "False": False, "nan": math.nan, "inf": math.inf}

_Number = Callable[[str], Any] | None


def parse_nested(text: str, cause: str, *, number: _Number = None) -> Any:
    """JSON, or a value as Python or NumPy prints it. `number` gets each number as it is written."""
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False, parse_int=number, parse_float=number)
    printed = _Printed(text, number)
    with suppress(ValueError, SyntaxError, TypeError, IndexError, RecursionError):
        value = printed.value()
        if not printed.tokens:
            return value
    if printed.tokens and printed.tokens[0][0] == "...":
        raise RowError(f"{cause}: {text[:40]!r}... was saved with '...' in place of some items")
    raise RowError(f"{cause}: {text[:40]!r}... is not valid JSON")


def parsed_if_possible(cell: Any) -> Any:
    """The value that a cell of text spells; any other cell as it is."""
    with suppress(RowError):
        return parse_nested(cell, "") if isinstance(cell, str) else cell
    return cell


class _Printed:
    def __init__(self, text: str, number: _Number) -> None:
        self.tokens = deque(_TOKEN.finditer(text))
        self._number = number

    def value(self) -> Any:
        if self.tokens[0][0] == "...":
            raise ValueError
        token = self.tokens.popleft()
        if token["text"]:
            return ast.literal_eval(token[0])
        if token["number"]:
            is_whole = token[0].lstrip("+-").isdecimal()
            return (self._number or (int if is_whole else float))(token[0])
        if token["wrapper"]:
            return self._items(")", self._argument)[0]
        if token[0] in "[(":
            return self._items("]" if token[0] == "[" else ")", self.value)
        if token[0] == "{":
            return dict(self._items("}", self._entry))
        if token[0] in _CONSTANTS:
            return _CONSTANTS[token[0]]
        raise ValueError

    def _items(self, closing: str, read: Callable[[], Any]) -> list[Any]:
        items = []
        while not self._took(closing):
            items.append(read())
            self._took(",")
        return items

    def _entry(self) -> tuple[Any, Any]:
        key = self.value()
        if not self._took(":"):
            raise ValueError
        return key, self.value()

    def _argument(self) -> Any:
        """Those with a keyword, such as `dtype=int32`, say nothing of the values."""
        if not self.tokens[0]["keyword"]:
            return self.value()
        self.tokens.popleft()
        _ = self.value() if self.tokens[0][0] == "(" else self.tokens.popleft()
        return None

    def _took(self, mark: str) -> bool:
        if found := self.tokens[0][0] == mark:
            self.tokens.popleft()
        return found
