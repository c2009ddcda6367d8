"""JSON Lines, and a JSON array of objects. A task sees each value as it was written.

That is why Arrow does not infer the types: it would turn 1 into 1.0 beside 2.5, give an object the
keys of its neighbours, and refuse a column of mixed values.
"""

import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from typing import Any

import pyarrow as pa

from prefixscore._inputs.columns import Kind, as_field, match_names, merge, to_column
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import (
    batched,
    encoding_of,
    is_damaged,
    open_text,
)
from prefixscore._inputs.locations import Location
from prefixscore._table.rows import READ_ERROR

MAX_ARRAY_CHARACTERS = 256 << 20
_DEEPEST_TYPE = 16
_ARRAY_OF_OBJECTS = re.compile(r"\s*\[\s*[{\]]")
_SCALARS: dict[object, pa.DataType] = {
    type(None): pa.null(),
    bool: pa.bool_(),
    int: pa.int64(),
    "huge": pa.uint64(),
    float: pa.float64(),
    str: pa.string(),
}


@dataclass(frozen=True, kw_only=True)
class JsonShard(Shard):
    keys: list[str]
    """The schema's columns, as the file spells them."""

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        schema = self.schema.append(pa.field(READ_ERROR, pa.string()))
        for batch in batched(_texts(location, self.encoding), start):
            records = [_parse(place, text) for place, text in batch]
            columns = [
                to_column([record.get(key) for record in records], field)
                for key, field in zip([*self.keys, READ_ERROR], schema, strict=True)
            ]
            yield pa.Table.from_arrays(columns, schema=schema)


def scan_json(location: Location, wanted: Wanted) -> Shard:
    encoding, guessed = encoding_of(location, wanted.encoding)
    kinds: dict[str, Kind] = {}
    exact: dict[str, bool] = {}
    rows = size = 0
    first_error = None
    for place, text in _texts(location, encoding):
        rows, size = rows + 1, size + len(text)
        record = _parse(place, text)
        first_error = first_error or record.get(READ_ERROR)
        record.pop(READ_ERROR, None)
        for key, value in record.items():
            if key not in kinds:
                kinds[key] = pa.null()
                exact[key] = match_names([key], wanted.columns)[0] in wanted.columns
            kinds[key] = merge(kinds[key], _kind(_shape(value), exact[key]), exact=exact[key])
    if first_error and not kinds:
        raise ValueError(f"expected one JSON object a line, or an array of them ({first_error})")
    names = match_names(list(kinds), wanted.columns)
    return JsonShard(
        rows=rows,
        schema=pa.schema(map(as_field, names, kinds.values())),
        decoded_bytes=size,
        notes=tuple(filter(None, [guessed])),
        encoding=encoding,
        keys=list(kinds),
    )


def _texts(location: Location, encoding: str) -> Iterator[tuple[str, str]]:
    """Each record's place in the file, and its JSON text."""
    with open_text(location, encoding) as text:
        start = text.read(4096)
        if not _ARRAY_OF_OBJECTS.match(start):
            lines = chain(io.StringIO(start + text.readline(), newline=""), text)
            yield from ((f"line {n}", line) for n, line in enumerate(lines, 1) if line.strip())
            return
        whole = start + text.read(MAX_ARRAY_CHARACTERS)
    if len(whole) > MAX_ARRAY_CHARACTERS:
        raise ValueError("a JSON array may hold 256 MiB at most; save it as JSON Lines")
    for number, item in enumerate(json.loads(whole, strict=False), start=1):
        yield f"item {number}", json.dumps(item, ensure_ascii=False)


def _parse(place: str, text: str) -> dict[str, Any]:
    try:
        record = json.loads(text, strict=False)
        if not isinstance(record, dict):
            raise ValueError("it is not an object")
        if is_damaged(json.dumps(record, ensure_ascii=False) if "\\u" in text else text):
            raise ValueError("it is not valid Unicode")
    except (ValueError, RecursionError) as error:
        why = (
            f"{error.msg} at column {error.colno}"
            if isinstance(error, json.JSONDecodeError)
            else error
        )
        return {READ_ERROR: f"malformed JSON: {place}: {why}"}
    return record


def _shape(value: Any, depth: int = 0) -> Any:
    """A value's structure without its content, so that each structure is typed only once."""
    if depth > _DEEPEST_TYPE:
        return None
    if isinstance(value, list):
        return frozenset(_shape(item, depth + 1) for item in value)
    if isinstance(value, dict):
        return tuple((key, _shape(item, depth + 1)) for key, item in value.items()) or None
    if type(value) is int and abs(value) > 2**53:  # a float would round it
        return "huge" if 0 < value < 2**63 else None
    return type(value)


@lru_cache(maxsize=4096)
def _kind(shape: Any, exact: bool) -> Kind:
    if isinstance(shape, frozenset):
        item: Kind = pa.null()
        for member in sorted(shape, key=repr):
            item = merge(item, _kind(member, exact), exact=exact)
        return None if item is None else pa.list_(item)
    if isinstance(shape, tuple):
        children = {key: _kind(member, exact) for key, member in shape}
        # Tasks drop a struct's null fields, so an object that really has one stays JSON.
        lossy = any(kind is None or (exact and kind == pa.null()) for kind in children.values())
        return None if lossy else pa.struct(children)
    return _SCALARS.get(shape)
