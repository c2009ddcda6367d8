from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixscore._inputs.columns import match_names, to_column
from prefixscore._inputs.locations import Location
from prefixscore._inputs.options import InputOptions
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import READ_ERROR

BATCH_ROWS = 1024


@dataclass(frozen=True, kw_only=True)
class Wanted(InputOptions):
    """What a scan is to look for."""

    columns: list[str]
    """Names to give to the columns that differ from them only in case or spacing."""
    exact: list[str]
    """Those whose values must reach the task just as they are written."""
    required: list[tuple[str, ...]]
    whole_files: bool = False
    """Whether a text file that is no table is one document."""

    def found_in(self, names: Collection[str]) -> int:
        """How many of the required values these columns hold."""
        return sum(any(find_column(name, names) for name in choices) for choices in self.required)

    def renamed(self, schema: pa.Schema) -> pa.Schema:
        names = match_names(schema.names, self.columns)
        return pa.schema(field.with_name(name) for field, name in zip(schema, names, strict=True))


@dataclass(frozen=True, kw_only=True)
class Shard(ABC):
    """What a scan learnt about one file."""

    rows: int
    schema: pa.Schema
    """Its columns, with wanted ones under their wanted names."""
    decoded_bytes: int
    encoding: str = ""
    """Of a text file."""
    notes: tuple[str, ...] = ()
    """Guesses that the user should know of. Each has {} for the file or files."""
    is_split: bool = False
    """Whether its rows are one of several splits in the file."""

    @abstractmethod
    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        """The rows from `start` on. A `READ_ERROR` column may mark those that are unreadable."""

    def described(self) -> dict[str, Any]:
        """What a job's manifest says of it."""
        return {"rows": self.rows, "encoding": self.encoding}

    def table(self, columns: Iterable[Sequence[Any]]) -> pa.Table:
        """From the values of each of its columns, and last those of `READ_ERROR`."""
        schema = self.schema.append(pa.field(READ_ERROR, pa.string()))
        return pa.Table.from_arrays(list(map(to_column, columns, schema)), schema=schema)


def from_row(batches: Iterable[pa.RecordBatch], start: int, names: list[str]) -> Iterator[pa.Table]:
    for batch in batches:
        if start < len(batch):
            table = pa.Table.from_batches([batch.slice(start)])
            table.validate(full=True)  # a text column may hold bytes that are not
            yield table.rename_columns(names)
        start = max(0, start - len(batch))
