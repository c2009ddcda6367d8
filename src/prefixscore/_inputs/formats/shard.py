from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from prefixscore._inputs.locations import Location

BATCH_ROWS = 1024


@dataclass(frozen=True)
class Wanted:
    """The columns that a task reads: all of them, and those that it cannot do without."""

    columns: list[str]
    required: list[tuple[str, ...]]
    encoding: str | None = None
    """The text files' encoding, if the user named it."""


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
    """Guesses that the user should know of."""

    @abstractmethod
    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        """The rows from `start` on. A `READ_ERROR` column may mark those that are unreadable."""
