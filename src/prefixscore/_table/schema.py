"""The columns that a task reads and adds."""

from collections.abc import Collection, Iterable
from typing import Any

import pyarrow as pa

from prefixscore._errors import RowError, UsageError
from prefixscore._table.task import Result, Task


def input_columns(task: Task[Any]) -> list[str]:
    required = [name for names in task.required_columns() for name in names]
    return list(dict.fromkeys([*required, *task.optional_columns()]))


def result_schema(task: Task[Any]) -> pa.Schema:
    always = [pa.field("warnings", pa.list_(pa.string())), pa.field("error", pa.string())]
    return pa.schema([*task.result_fields(), *always])


def added_schema(task: Task[Any]) -> pa.Schema:
    return pa.schema(f.with_name(task.column_prefix + f.name) for f in result_schema(task))


def tabulate(task: Task[Any], outcomes: Iterable[Result | RowError] | pa.Table) -> pa.Table:
    """What `Task.run` gave, under `result_schema`."""
    schema = result_schema(task)
    if isinstance(outcomes, pa.Table):
        return outcomes.select(schema.names).cast(schema)
    rows = [{"error": str(row)} if isinstance(row, RowError) else row for row in outcomes]
    return pa.Table.from_pylist([{"warnings": []} | row for row in rows], schema)


def check_columns(task: Task[Any], names: Collection[str], where: str) -> None:
    for choices in task.required_columns():
        if not any(name in names for name in choices):
            wanted, found = " or ".join(map(repr, choices)), ", ".join(map(repr, names))
            raise UsageError(f"{where} has no column {wanted}; it has {found or 'none'}")
    check_unused(added_schema(task).names, names, where)


def check_unused(added: Collection[str], names: Collection[str], where: str) -> None:
    for name in added:
        if name in names:
            raise UsageError(
                f"{where} already has a column {name!r}, which would be overwritten; "
                "choose other names for the added columns with --column-prefix"
            )
