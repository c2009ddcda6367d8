"""Rows as Python holds them: a frame, an Arrow stream, a dict of columns, or a list of rows.

Only the columns that a task reads go through Arrow, so the others come back untouched.
"""

import json
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import pyarrow as pa

from prefixscore._errors import UsageError, reworded
from prefixscore._table.cells import as_python
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import JSON_TEXT, lending
from prefixscore._table.schema import input_columns, retyped
from prefixscore._table.task import Task
from prefixscore._text.template import is_media

Run = Callable[[pa.Table], pa.Table]
"""Gives a table with more columns after its own."""
_INSTEAD_OF_VIEWS = {pa.string_view().id: pa.large_string(), pa.binary_view().id: pa.large_binary()}


def with_results(batch: Any, task: Task[Any], run: Run) -> Any:
    """`batch` in its own kind, with the columns that `run` adds."""
    if isinstance(batch, pa.Table):
        return _table_with_results(batch, run)
    if isinstance(batch, pa.RecordBatch):
        table = _table_with_results(pa.Table.from_batches([batch]), run)
        return pa.record_batch([column.combine_chunks() for column in table.columns], table.schema)
    if (pandas := sys.modules.get("pandas")) and isinstance(batch, pandas.DataFrame):
        return _frame_with_results(pandas, batch, task, run)
    if (polars := sys.modules.get("polars")) and isinstance(batch, polars.DataFrame):
        if polars.Object in batch.dtypes:  # Arrow would get only the objects' addresses
            added = _added(batch.columns, lambda n: batch[n].to_list(), task, run, from_arrow=True)
        else:
            added = run(batch.to_arrow()).drop_columns(batch.columns)
        return batch.hstack(polars.from_arrow(added))
    if hasattr(batch, "__arrow_c_stream__"):
        with reworded(f"this {type(batch).__name__} is no table: ", pa.ArrowInvalid):
            reader = pa.RecordBatchReader.from_stream(batch)
        return _table_with_results(reader.read_all(), run)
    if isinstance(batch, Mapping):
        added = _added(list(batch), batch.__getitem__, task, run, from_arrow=True)
        return {**batch, **{name: _TypedList(added[name]) for name in added.column_names}}
    if isinstance(batch, list | tuple) and all(isinstance(row, Mapping) for row in batch):
        if not batch:
            return []
        names = list(dict.fromkeys(name for row in batch for name in row))
        added = _added(names, lambda n: [row.get(n) for row in batch], task, run, from_arrow=False)
        return [{**row, **results} for row, results in zip(batch, added.to_pylist(), strict=True)]
    raise UsageError(
        "a scorer takes an Arrow table or stream, a pandas or Polars frame, a dict of columns or a "
        f"list of dicts, and this {type(batch).__name__} is none of those"
    )


def _table_with_results(table: pa.Table, run: Run) -> pa.Table:
    """A slice of a column of views counts all the column's bytes, so every row would look huge."""
    plain = pa.schema(retyped(field, _INSTEAD_OF_VIEWS) for field in table.schema)
    if plain == table.schema:
        return run(table)
    found = run(table.cast(plain))
    for place in range(table.num_columns, found.num_columns):
        table = table.append_column(found.field(place), found.column(place))
    return table


class _TypedList(list[Any]):
    """It keeps its Arrow type, which `datasets` cannot infer from a batch with no error."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        super().__init__(column.to_pylist())
        self._type = column.type

    def __arrow_array__(self, type: pa.DataType | None = None) -> pa.Array:
        return pa.array(list(self), type or self._type)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _frame_with_results(pandas: Any, frame: Any, task: Task[Any], run: Run) -> Any:
    if not frame.columns.is_unique:
        raise UsageError(
            f"the frame has several columns named {frame.columns.value_counts().index[0]!r}"
        )

    def cells(name: Any) -> list[Any]:
        return frame[name].astype(object).where(frame[name].notna(), None).tolist()

    added = _added(list(frame.columns), cells, task, run, from_arrow=True)
    # Otherwise one failed row would turn `best` into floats.
    nullable = {pa.int32(): pandas.Int32Dtype(), pa.int64(): pandas.Int64Dtype()}
    results = added.to_pandas(types_mapper=nullable.get)
    return frame.assign(**{name: results[name].array for name in added.column_names})


def _added(
    names: list[Any], cells: Callable[[Any], Any], task: Task[Any], run: Run, *, from_arrow: bool
) -> pa.Table:
    by_text = {str(name): name for name in names}
    reads = input_columns(task.for_columns(by_text))
    used = {found[0] for name in reads if (found := find_column(name, by_text))}
    listed = {name: _listed(name, cells(by_text[name])) for name in used or list(by_text)[:1]}
    if len(lengths := {len(column) for column in listed.values()}) > 1:
        raise UsageError(f"the columns {', '.join(map(repr, sorted(used)))} differ in length")
    nothing = [None] * max(lengths, default=0)
    schema = pa.schema(pa.field(name, pa.large_string(), metadata=JSON_TEXT) for name in by_text)
    with lending() as lend:
        default = partial(_without_json_type, lend)
        texts = {
            n: [_as_json(cell, from_arrow, default) for cell in own] for n, own in listed.items()
        }
        table = pa.table([texts.get(name, nothing) for name in by_text], schema=schema)
        return run(table).drop_columns(list(by_text))


def _listed(name: str, column: Any) -> Any:
    if isinstance(column, str | Mapping) or not hasattr(column, "__len__"):
        raise UsageError(
            f"{name!r} is one value, not a column. Put one row in a list, "
            "and give Dataset.map batched=True"
        )
    return column.to_pylist() if hasattr(column, "to_pylist") else column


def _as_json(cell: Any, from_arrow: bool, default: Callable[[object], object]) -> str:
    """Columns mostly come from Arrow, whose structs give each row the fields of all the others."""

    def plain(value: Any) -> Any:
        if isinstance(value, str):
            return value
        value = as_python(value)
        if isinstance(value, Mapping):
            return {k: plain(v) for k, v in value.items() if v is not None or not from_arrow}
        return list(map(plain, value)) if isinstance(value, list | tuple) else value

    return json.dumps(plain(cell), default=default)


def _without_json_type(lend: Callable[[object], object], value: object) -> object:
    if is_media(value):  # bytes, or a PIL image
        return lend(value)
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else str(value)
