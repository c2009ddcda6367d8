"""Running a task over a table, so that a bad row touches no other."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pyarrow as pa

from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore.tasks._rows import READ_ERROR, read_rows
from prefixscore.tasks._task import Result, Task

_TOKENS_PER_CALL = 1 << 22  # 16 MiB of paths


def run_table(task: Task[Any], model: Model, table: pa.Table) -> pa.Table:
    task._check_columns(table.column_names, "the table")
    outcomes: dict[int, Result | RowError] = {}
    batches = _prepared_batches(task, model, table, outcomes)
    # The next batch is tokenised while the model runs this one.
    with ThreadPoolExecutor(1) as pool:
        upcoming = pool.submit(next, batches, None)
        while batch := upcoming.result():
            upcoming = pool.submit(next, batches, None)
            outcomes.update(zip(batch, task._run(model, list(batch.values())), strict=True))

    rows = [_as_columns(outcomes[index]) for index in range(len(table))]
    if READ_ERROR in table.column_names:
        table = table.drop_columns(READ_ERROR)
    for field in task._added_schema():
        name = field.name.removeprefix(task.column_prefix)
        table = table.append_column(field, pa.array([row.get(name) for row in rows], field.type))
    return table


def _prepared_batches(
    task: Task[Any], model: Model, table: pa.Table, failures: dict[int, Result | RowError]
) -> Iterator[dict[int, Any]]:
    batch: dict[int, Any] = {}
    size = 0
    for index, row in enumerate(read_rows(table, [*task._columns(), READ_ERROR])):
        try:
            if row.get(READ_ERROR):
                raise RowError(row[READ_ERROR])
            batch[index] = task._prepare(model, row)
        except RowError as error:
            failures[index] = error
            continue
        size += batch[index].size
        if size >= _TOKENS_PER_CALL:
            yield batch
            batch, size = {}, 0
    yield batch


def _as_columns(outcome: Result | RowError) -> Result:
    return {"warnings": []} | (
        {"error": str(outcome)} if isinstance(outcome, RowError) else outcome
    )
