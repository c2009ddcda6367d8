"""Table cells as the Python values that users wrote."""

import json
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from prefixscore._errors import RowError
from prefixscore._table.cells import as_list
from prefixscore._table.column_names import find_column, follow
from prefixscore._text.nested import parse_nested

JSON_TEXT = {b"prefixscore.encoding": b"json"}
"""Field metadata of a column whose values have no single Arrow type, and are held as JSON."""

_LENT = "\0lent"
_lent: dict[str, object] = {}

READ_ERROR = "__prefixscore_read_error__"
"""A column in which a reader says why it could not read a row."""

_ROWS_AT_ONCE = 256


@contextmanager
def lending() -> Iterator[Callable[[object], object]]:
    """Gives a JSON value that stands for an object, such as an image, until the block ends."""
    keys = []

    def lend(value: object) -> object:
        keys.append(uuid.uuid4().hex)
        _lent[keys[-1]] = value
        return {_LENT: keys[-1]}

    try:
        yield lend
    finally:
        for key in keys:
            del _lent[key]


def read_rows(table: pa.Table, names: Iterable[str]) -> list[dict[str, Any]]:
    """The table's rows, with those of the columns, or paths into columns, `names` that it has."""
    rows: list[dict[str, Any]] = [{} for _ in range(len(table))]
    for name in names:
        if found := find_column(name, table.column_names):
            column, steps = found
            for row, value in zip(rows, _values(table.field(column), table[column]), strict=True):
                value = follow(value, steps) if steps else value
                row[name] = None if value != value else value  # NaN is how pandas says "missing"
    return rows


def readable_rows(
    table: pa.Table, names: list[str], max_mb: float
) -> Iterator[dict[str, Any] | RowError]:
    """The same, a few at a time, with an error for a row that is huge or marked by its reader."""
    columns = (find_column(name, table.column_names) for name in [*names, READ_ERROR])
    used = list(dict.fromkeys(found[0] for found in columns if found))
    for start in range(0, len(table), _ROWS_AT_ONCE):
        some = table.slice(start, _ROWS_AT_ONCE).select(used)
        fits = some.nbytes <= max_mb * 2**20
        for piece in [some] if fits else (some.slice(row, 1) for row in range(len(some))):
            if (size := piece.nbytes / 2**20) > max_mb:
                yield RowError(f"too large: the row has {size:.3g} MiB; --max-row-mb is {max_mb:g}")
                continue
            for row in read_rows(piece, [*names, READ_ERROR]):
                yield RowError(row[READ_ERROR]) if row.get(READ_ERROR) else row


def list_in(cell: Any, what: str) -> Sequence[Any]:
    """The items of a cell, which may have them written out."""
    if isinstance(cell, str):
        cell = parse_list(cell, what) if cell.strip() else None
    return as_list(cell, what)


def parse_list(text: str, what: str = "candidates") -> list[Any]:
    """A list written in a cell as JSON, or as Python or NumPy print one. Numbers stay text."""
    with suppress(RowError):
        if isinstance(value := parse_nested(text, "", number=str), list):
            return value
    raise RowError(f'bad {what}: expected a list such as ["a", "b"], not {text[:60]!r}')


def _values(field: pa.Field, column: pa.ChunkedArray) -> list[Any]:
    values = column.to_pylist()
    if field.metadata == JSON_TEXT:
        return [None if text is None else _from_json(text) for text in values]
    return [_plain(value, field.type) for value in values] if _has_keys(field.type) else values


def _or_lent(value: dict[str, Any]) -> Any:
    return _lent.get(str(value[_LENT]), value) if _LENT in value else value


_from_json = json.JSONDecoder(object_hook=_or_lent).decode


def _has_keys(kind: pa.DataType) -> bool:
    children = (kind.field(index).type for index in range(kind.num_fields))
    return pa.types.is_struct(kind) or any(map(_has_keys, children))


def _plain(value: Any, kind: pa.DataType) -> Any:
    """Maps become dicts, and a struct loses the null fields that other rows forced on it."""
    if value is None or not kind.num_fields:
        return value
    if pa.types.is_map(kind):
        return {key: _plain(item, kind.item_type) for key, item in value}
    if pa.types.is_struct(kind):
        return {f.name: _plain(value[f.name], f.type) for f in kind if value[f.name] is not None}
    return [_plain(item, kind.value_type) for item in value]
