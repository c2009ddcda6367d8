"""A task's results as a table, and back. `Task.run` may give them in either form."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from prefixscore._errors import RowError, each
from prefixscore._table.schema import result_schema
from prefixscore._table.task import Result, Task


def as_table(task: Task[Any], results: Iterable[Result | RowError] | pa.Table) -> pa.Table:
    schema = result_schema(task)
    if isinstance(results, pa.Table):
        return results.select(schema.names).cast(schema)
    cells = each(task.as_cells, results)
    rows = ({"error": str(row)} if isinstance(row, RowError) else row for row in cells)
    return pa.Table.from_pylist([{"warnings": []} | row for row in rows], schema)


def as_rows(results: Iterable[Result | RowError] | pa.Table) -> list[Result | RowError]:
    if isinstance(results, pa.Table):
        return [RowError(row["error"]) if row["error"] else row for row in results.to_pylist()]
    return list(results)
