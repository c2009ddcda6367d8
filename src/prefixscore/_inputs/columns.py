"""One schema of plain Arrow types, from files that each have their own."""

import contextlib
import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any, TypeAlias

import pyarrow as pa
from pyarrow import types

from prefixscore._table.column_names import loose
from prefixscore._table.rows import JSON_TEXT, read_rows

Kind: TypeAlias = pa.DataType | None
"""A column's type; None if its values have no single one, and are carried as JSON text."""


def match_names(names: Sequence[str], wanted: Collection[str]) -> list[str]:
    """`names`, with a wanted name in place of one that differs only in case or spacing."""
    matched = list(names)
    for name in wanted:
        alike = [i for i, own in enumerate(names) if loose(own) == loose(name)]
        if name not in names and len(alike) == 1 and names[alike[0]] not in wanted:
            matched[alike[0]] = name
    return matched


def as_field(name: str, kind: Kind) -> pa.Field:
    return pa.field(name, pa.string(), metadata=JSON_TEXT) if kind is None else pa.field(name, kind)


def kind_of(field: pa.Field) -> Kind:
    return None if field.metadata == JSON_TEXT else plain_type(field.type)


def plain_type(kind: pa.DataType) -> pa.DataType:
    """`kind` without the large, view, dictionary and extension forms that writers choose."""
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_large_string(kind) or types.is_string_view(kind):
        return pa.string()
    if types.is_large_binary(kind) or types.is_binary_view(kind):
        return pa.binary()
    if types.is_map(kind):
        return pa.map_(plain_type(kind.key_type), plain_type(kind.item_type))
    if types.is_struct(kind):
        return pa.struct([(child.name, plain_type(child.type)) for child in kind])
    return pa.list_(plain_type(kind.value_type)) if kind.num_fields else kind


def merge(a: Kind, b: Kind, *, exact: bool) -> Kind:
    """A type for the values of both. With `exact`, 1 may not turn into 1.0, nor keys move."""
    if a is None or b is None:
        return None
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    if types.is_list(a) and types.is_list(b):
        item = merge(a.value_type, b.value_type, exact=exact)
        return None if item is None else pa.list_(item)
    if types.is_struct(a) and types.is_struct(b):
        if a.names != b.names and (exact or sorted(a.names) != sorted(b.names)):
            return None
        children = {f.name: merge(f.type, b.field(f.name).type, exact=exact) for f in a}
        return None if any(kind is None for kind in children.values()) else pa.struct(children)
    if types.is_floating(a) != types.is_floating(b) and (exact or pa.uint64() in (a, b)):
        return None
    try:
        schemas = [pa.schema({"value": a}), pa.schema({"value": b})]
        return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def unify(schemas: Iterable[pa.Schema], exact: Collection[str]) -> pa.Schema:
    kinds: dict[str, Kind] = {}
    for schema in schemas:
        for field in schema:
            known = kinds.get(field.name, pa.null())
            kinds[field.name] = merge(known, kind_of(field), exact=field.name in exact)
    return pa.schema(as_field(name, kind) for name, kind in kinds.items())


def to_column(values: Sequence[Any], field: pa.Field) -> pa.Array:
    if field.metadata == JSON_TEXT:
        values = [
            v if v is None else json.dumps(v, ensure_ascii=False, default=str) for v in values
        ]
    return pa.array(values, field.type)


def conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """`table` under `schema`, with nulls for the columns that it lacks."""
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif field.metadata == JSON_TEXT and table.field(field.name).metadata != JSON_TEXT:
            values = [row[field.name] for row in read_rows(table, [field.name])]
            columns.append(to_column(values, field))
        else:
            columns.append(_cast(table[field.name], field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _cast(column: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray | pa.Array:
    if column.type == kind:
        return column
    if _casts_soundly(column.type):
        with contextlib.suppress(pa.ArrowNotImplementedError):
            return column.cast(kind)
    return pa.array(column.to_pylist(), kind)


def _casts_soundly(kind: pa.DataType) -> bool:
    # Arrow's cast gives invalid arrays for nested nulls, and cannot be trusted with list views.
    if types.is_null(kind) or types.is_list_view(kind) or types.is_large_list_view(kind):
        return False
    return all(_casts_soundly(kind.field(index).type) for index in range(kind.num_fields))
