"""Running a task over a table, so that a bad row touches no other."""

from collections.abc import Iterator
from functools import partial
from itertools import tee
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._table.results import as_table
from prefixscore._table.rows import READ_ERROR, readable_rows
from prefixscore._table.schedules import Calls, Schedule
from prefixscore._table.schema import added_schema, check_columns, fitted_to, input_columns
from prefixscore._table.task import Task

_TOKENS_PER_CALL = 1 << 19
_IMAGE_BYTES_PER_CALL = 32 << 20


def run_table(task: Task[Any], model: Model, table: pa.Table, schedule: Schedule) -> pa.Table:
    task = fitted_to(task, table.column_names)
    check_columns(task, table.schema, "the table")
    failures: dict[int, RowError] = {}
    results = schedule(_calls(task, model, table, failures))

    added = pa.concat_tables([*results, as_table(task, failures.values())])
    if failures:
        good = np.delete(np.arange(len(table)), list(failures))
        added = added.take(np.argsort([*good, *failures]))
    if READ_ERROR in table.column_names:
        table = table.drop_columns(READ_ERROR)
    for field, column in zip(added_schema(task), added.columns, strict=True):
        table = table.append_column(field, column)
    return table


def prepared_rows(task: Task[Any], model: Model, table: pa.Table) -> Iterator[Any]:
    """For each row, what the task prepares of it. It sees only the rows that could be read."""
    rows, again = tee(readable_rows(table, input_columns(task), task.max_row_mb))
    prepared = iter(task.prepare(model, (row for row in again if not isinstance(row, RowError))))
    nothing = object()
    for row in rows:
        item: Any = row if isinstance(row, RowError) else next(prepared, nothing)
        if item is nothing:
            raise ValueError("a task's prepare gave fewer items than it was given rows")
        yield item
    if next(prepared, nothing) is not nothing:
        raise ValueError("a task's prepare gave more items than it was given rows")


def _calls(task: Task[Any], model: Model, table: pa.Table, failures: dict[int, RowError]) -> Calls:
    batch, size, held = [], 0, dict[int, int]()
    for index, row in enumerate(prepared_rows(task, model, table)):
        if isinstance(row, RowError):
            failures[index] = row
            continue
        batch.append(row)
        size += row.size
        for fan in getattr(row, "fans", ()) if model.has_met_images else ():
            held = {picture.number: picture.held_bytes for picture in fan.pictures} | held
        if size >= _TOKENS_PER_CALL or (held and sum(held.values()) >= _IMAGE_BYTES_PER_CALL):
            yield partial(_run, task, model, batch)
            batch, size, held = [], 0, {}
    if batch:
        yield partial(_run, task, model, batch)


def _run(task: Task[Any], model: Model, batch: list[Any]) -> pa.Table:
    results = as_table(task, task.run(model, batch))
    if len(results) != len(batch):
        raise ValueError(f"a task's run gave {len(results)} results for {len(batch)} rows")
    return results
