"""Single cells: whether one is filled, and what it holds."""

import math
from collections.abc import Sequence
from typing import Any

from prefixscore._errors import RowError

IGNORED = -100
"""The label of a position that the loss leaves out."""


def is_absent(value: object) -> bool:
    """Null, or what stands for it: a blank cell in CSV, NaN in pandas."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def as_python(value: Any) -> Any:
    """An array or a tensor as lists and numbers, and anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_list(value: Any, what: str) -> Sequence[Any]:
    """It has at least one item."""
    if (value := as_python(value)) is not None and not isinstance(value, list | tuple):
        raise RowError(f"bad {what}: expected a list, not {type(value).__name__}")
    if not value:
        raise RowError(f"no {what}")
    return value


def as_text(value: object, name: str) -> str:
    """A cell's text. JSON may hold an answer such as 42 as a number."""
    if isinstance(value, str):
        return value
    if is_absent(value):
        raise RowError(f"null {name}")
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise RowError(f"bad {name}: expected text, not {type(value).__name__}")
    return str(value)
