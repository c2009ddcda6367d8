"""The rows in a JSON file that is one value, and not a row on each line."""

import json
from collections.abc import Iterator
from typing import Any

from prefixscore._inputs.formats.shard import Wanted
from prefixscore._inputs.splits import chosen_splits

DECODER = json.JSONDecoder(
    strict=False, parse_constant=lambda name: None if name == "NaN" else float(name)
)
"""NaN is how pandas says "missing"."""


def document_rows(text: str, wanted: Wanted, where: object) -> tuple[list[Any], bool]:
    """The rows, and whether they are one of several splits."""
    values = list(_values(text))
    if len(values) > 1:  # indented objects, one after another
        return values, False
    [document] = values
    if not isinstance(document, dict):
        return document, False
    if (rows := _from_pandas(document, wanted)) is not None:
        return rows, False
    lists = {key: value for key, value in document.items() if _is_rows(value)}
    if wanted.found_in(document) or not lists:
        return [document], False
    lists = {key: rows for key, rows in lists.items() if wanted.found_in(rows[0])} or lists
    if len(lists) == 1 and wanted.split not in lists:
        return next(iter(lists.values())), False
    return [row for name in chosen_splits(wanted.split, lists, where) for row in lists[name]], True


def _values(text: str) -> Iterator[Any]:
    end = 0
    while (start := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore[attr-defined]
        value, end = DECODER.raw_decode(text, start)
        yield value


def _is_rows(value: object) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _from_pandas(document: dict[str, Any], wanted: Wanted) -> list[Any] | None:
    """The rows, if this is one of the layouts that `DataFrame.to_json` writes."""
    if {"columns", "data"} <= document.keys() <= {"columns", "index", "data"}:
        return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    inner = list(document.values())
    if not inner or not all(isinstance(v, dict) and v.keys() == inner[0].keys() for v in inner):
        return None
    if wanted.found_in(inner[0]) and not wanted.found_in(document):  # a row for each index
        return inner
    if len(inner) > 1 or all(key.isdecimal() for key in inner[0]):  # the default: by column
        return [{name: cells[key] for name, cells in document.items()} for key in inner[0]]
    return None
