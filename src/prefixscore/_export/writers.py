"""The formats of `export`. Each writes a batch of rows at a time."""

import json
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from prefixscore._errors import UsageError
from prefixscore._export.query import Selection, quoted
from prefixscore._labels.trec import trec_order
from prefixscore._table.rows import JSON_TEXT

_FORMULA = "(?s)^([\t\r]|\\s*[=+@\\-\uff1d\uff0b\uff20\uff0d].)"  # also in their full-width forms
_NUMBER = r"^ *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *$"
_NESTED = {"list", "array", "struct", "map", "union"}
_BYTES_IN_A_ROW_GROUP = 8 << 20


class Written(NamedTuple):
    rows: int
    guarded: int = 0


def write_csv(selection: Selection, file: BinaryIO) -> Written:
    """Lists and objects are written as JSON."""
    reader = selection.read([_as_cell(sql, kind) for _, sql, kind in selection.columns])
    names, guarded = _guarded(pa.array(selection.names))
    schema, rows = pa.schema(zip(names.to_pylist(), reader.schema.types, strict=True)), 0
    with pyarrow.csv.CSVWriter(file, schema) as writer:
        for batch in reader:
            columns, counts = zip(*map(_guarded, batch.columns), strict=True)
            writer.write_batch(pa.record_batch(list(columns), schema))
            rows, guarded = rows + len(batch), guarded + sum(counts)
    return Written(rows, guarded)


def write_json_lines(selection: Selection, file: BinaryIO) -> Written:
    pairs = ", ".join(quoted(name, "'") + f", {sql}" for name, sql, _ in selection.columns)
    rows = 0
    for batch in selection.read([f"json_object({pairs})::VARCHAR"]):
        file.write("".join(_strict(line) + "\n" for line in batch[0].to_pylist()).encode())
        rows += len(batch)
    return Written(rows)


def write_parquet(selection: Selection, file: BinaryIO) -> Written:
    reader = selection.read()
    schema = pa.schema(
        pa.field(name, own, metadata=JSON_TEXT if str(kind) == "JSON" else None)
        for (name, _, kind), own in zip(selection.columns, reader.schema.types, strict=True)
    )
    rows, size, group = 0, 0, []
    with pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in reader:
            group.append(pa.record_batch(batch.columns, schema))
            rows, size = rows + len(batch), size + batch.nbytes
            if size >= _BYTES_IN_A_ROW_GROUP:
                writer.write_table(pa.Table.from_batches(group))
                size, group = 0, []
        if group:
            writer.write_table(pa.Table.from_batches(group))
    return Written(rows)


def write_trec(selection: Selection, file: BinaryIO) -> Written:
    """The selection has each query's id, its documents' ids and their relevance."""
    rows = 0
    for batch in selection.read(["#1::VARCHAR", "#2::VARCHAR[]", "#3"]):
        for query, ids, scores in zip(*(own.to_pylist() for own in batch.columns), strict=True):
            _check_ids(query, ids, len(scores))
            lines = (
                f"{query} Q0 {ids[place]} {rank} {scores[place]!r} prefixscore\n"
                for rank, place in enumerate(trec_order(ids, scores), 1)
            )
            file.write("".join(lines).encode())
        rows += len(batch)
    return Written(rows)


WRITERS: dict[str, Callable[[Selection, BinaryIO], Written]] = {
    ".csv": write_csv,
    ".jsonl": write_json_lines,
    ".parquet": write_parquet,
    ".trec": write_trec,
}


def _as_cell(sql: str, kind: Any) -> str:
    if str(kind) == "JSON":
        return f"{sql} ->> '$'"
    if kind.id in _NESTED:
        return f"to_json({sql})::VARCHAR"
    return sql if kind.id in ("boolean", "integer", "bigint", "double") else f"{sql}::VARCHAR"


def _guarded(cells: pa.Array) -> tuple[pa.Array, int]:
    """With an apostrophe before each cell that a spreadsheet would run, and how many there are."""
    if not pa.types.is_string(cells.type):
        return cells, 0
    runs = pc.match_substring_regex(cells, _FORMULA)
    if runs.true_count:
        runs = pc.and_not(runs, pc.match_substring_regex(cells, _NUMBER))
        cells = pc.if_else(runs, pc.binary_join_element_wise("'", cells, ""), cells)
    return cells, runs.true_count


def _strict(line: str) -> str:
    """JSON has no infinity and no NaN, so they are null."""
    if "Infinity" not in line and "NaN" not in line:
        return line
    row = json.loads(line, parse_constant=lambda _: None)
    return json.dumps(row, ensure_ascii=False, separators=(",", ":"))


def _check_ids(query: str | None, ids: list[str | None] | None, count: int) -> None:
    if ids is None or len(set(ids)) != count or len(ids) != count:
        raise UsageError(f"the query {query!r} does not have one id of its own for each document")
    for name in (query, *ids):
        if name is None or name.split() != [name]:
            raise UsageError(f"a TREC run cannot hold the id {name!r}, which is not one word")
