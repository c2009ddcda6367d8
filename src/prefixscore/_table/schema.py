"""The columns that a task reads and adds."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._table.column_names import find_column
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)


def fitted_to(task: Task[Any], names: Collection[str]) -> Task[Any]:
    """`task.for_columns`, with a note for each column that it then leaves out."""
    fitted = task.for_columns(names)
    for name in set(added_schema(task).names) - set(added_schema(fitted).names):
        _log.warning(
            "The input has a column %r, so ours is left out; --column-prefix keeps it.", name
        )
    return fitted


def input_columns(task: Task[Any]) -> list[str]:
    required = [name for names in task.required_columns() for name in names]
    return list(dict.fromkeys([*required, *task.optional_columns()]))


def result_schema(task: Task[Any]) -> pa.Schema:
    always = [pa.field("warnings", pa.list_(pa.string())), pa.field("error", pa.string())]
    return pa.schema([*task.result_fields(), *always])


def added_schema(task: Task[Any]) -> pa.Schema:
    return pa.schema(f.with_name(task.column_prefix + f.name) for f in result_schema(task))


def retyped(field: pa.Field, instead: Mapping[int, pa.DataType]) -> pa.Field:
    """With other types in place of some, which are named by their ids, in lists and structs too."""
    kind, inner = field.type, [field.type.field(n) for n in range(field.type.num_fields)]
    if (changed := [retyped(own, instead) for own in inner]) == inner or pa.types.is_map(kind):
        return field.with_type(instead.get(kind.id, kind))
    is_struct = pa.types.is_struct(kind)
    return field.with_type(pa.struct(changed) if is_struct else pa.large_list(*changed))


def check_columns(task: Task[Any], schema: pa.Schema, where: str) -> None:
    for choices in task.required_columns():
        if not any(_leads_somewhere(name, schema) for name in choices):
            wanted = " or ".join(map(repr, choices))
            found = ", ".join(repr(name) for field in schema for name in _named(field, choices))
            raise UsageError(f"{where} has no column {wanted}; it has {found or 'none'}")
    check_unused(added_schema(task).names, schema.names, where)


def _leads_somewhere(name: str, schema: pa.Schema) -> bool:
    if not (found := find_column(name, schema.names)):
        return False
    kind = schema.field(schema.names.index(found[0])).type
    for step in found[1]:
        if isinstance(kind, pa.StructType):
            if str(step) not in kind.names:
                return False
            kind = kind.field(str(step)).type
        elif isinstance(step, int):
            kind = getattr(kind, "value_type", None)
        else:
            break  # the types say no more
    return True


def _named(field: pa.Field, asked: Collection[str]) -> list[str]:
    """A column's name or, if a path into it was asked for, those of its fields."""
    if isinstance(field.type, pa.StructType) and any(n.startswith(field.name) for n in asked):
        return [f"{field.name}.{name}" for name in field.type.names]
    return [field.name]


def check_unused(added: Collection[str], names: Collection[str], where: str) -> None:
    for name in added:
        if name in names:
            raise UsageError(
                f"{where} already has a column {name!r}, which would be overwritten; "
                "choose other names for the added columns with --column-prefix"
            )
