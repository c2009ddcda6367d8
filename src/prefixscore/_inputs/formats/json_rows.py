"""JSON Lines, and JSON documents. A task sees each value as it was written.

That is why Arrow does not infer the types: it would turn 1 into 1.0 beside 2.5, give an object the
keys of its neighbours, and refuse a column of mixed values.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import filterfalse, islice
from typing import Any

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._inputs.columns import Kind, as_field, match_names, merge
from prefixscore._inputs.formats.json_documents import DECODER, document_rows
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import batched, encoding_of, is_damaged, open_text
from prefixscore._inputs.locations import Location
from prefixscore._table.rows import READ_ERROR

MAX_DOCUMENT_CHARACTERS = 256 << 20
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
    wanted: Wanted

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        keys = [*self.keys, READ_ERROR]
        for batch in batched(RecordTexts(location, self.encoding, self.wanted), start):
            records = [parse_record(place, text) for place, text in batch]
            batch.clear()
            yield self.table([record.pop(key, None) for record in records] for key in keys)


def scan_json(location: Location, wanted: Wanted) -> Shard:
    encoding, guessed = encoding_of(location, wanted.encoding)
    kinds: dict[str, Kind] = {}
    exact: dict[str, bool] = {}
    rows = size = 0
    first_error, texts = None, RecordTexts(location, encoding, wanted)
    for place, text in islice(texts, wanted.limit):
        rows, size = rows + 1, size + len(text)
        record = parse_record(place, text)
        first_error = first_error or record.get(READ_ERROR)
        record.pop(READ_ERROR, None)
        for key, value in record.items():
            if key not in kinds:
                kinds[key] = pa.null()
                exact[key] = match_names([key], wanted.columns)[0] in wanted.exact
            kinds[key] = merge(kinds[key], _kind(_shape(value), exact[key]), exact=exact[key])
    if first_error and not kinds:
        raise ValueError(f"expected one JSON object a line, or an array of them ({first_error})")
    return JsonShard(
        rows=rows,
        schema=wanted.renamed(pa.schema(map(as_field, kinds, kinds.values()))),
        decoded_bytes=size,
        notes=tuple(filter(None, [guessed])),
        is_split=texts.is_split,
        encoding=encoding,
        keys=list(kinds),
        wanted=wanted,
    )


@dataclass
class RecordTexts:
    """Each record's place in the file, and its JSON text."""

    location: Location
    encoding: str
    wanted: Wanted
    is_split: bool = False

    def __iter__(self) -> Iterator[tuple[str, str]]:
        if (rows := self._document()) is not None:
            for number, row in enumerate(rows, start=1):
                yield f"item {number}", json.dumps(row, ensure_ascii=False)
            return
        with open_text(self.location, self.encoding) as text:
            yield from ((f"line {n}", line) for n, line in enumerate(text, 1) if not line.isspace())

    def _document(self) -> list[Any] | None:
        """The rows, unless the file is JSON Lines."""
        with open_text(self.location, self.encoding) as text:
            first, second = (next(filterfalse(str.isspace, text), "") for _ in range(2))
            is_array = _ARRAY_OF_OBJECTS.match(first[:4096] + second[:4096])
            is_whole = first.rstrip().endswith("}")
            if not (is_array or first.lstrip().startswith("{")) or (
                is_whole and second and not is_array
            ):
                return None
            whole = first + second + text.read(MAX_DOCUMENT_CHARACTERS)
        may_be_lines = not is_array and (not second or second.startswith("{"))
        try:
            if len(whole) > MAX_DOCUMENT_CHARACTERS:
                raise ValueError("a JSON document may hold 256 MiB at most; save it as JSON Lines")
            rows, self.is_split = document_rows(whole, self.wanted, self.location)
        except (ValueError, RecursionError) as error:
            if may_be_lines and not isinstance(error, UsageError):
                return None  # whose first line is malformed
            raise
        return rows


def parse_record(place: str, text: str) -> dict[str, Any]:
    try:
        record = DECODER.decode(text)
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
