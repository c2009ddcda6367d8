"""Sorting rows by a key column: what Ray Data's sort is given, and the same sort in one process."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

KEY = "__prefixscore_key__"
"""Text that no two rows share, so that every sort gives the one order."""


class Sort(Protocol):
    def spans(self, most: int) -> list[range]:
        """The rows, as that many ranges at most, each of which is cheap to seek to."""

    def keyed(self, span: range) -> Iterator[pa.Table]:
        """Those rows with their `KEY`, in tables of bounded size."""

    def store(self, run: pa.Table) -> pa.Table:
        """Keep a run of the sorted rows, and give a receipt for it."""


def sort_in_process(sort: Sort) -> Iterator[pa.Table]:
    """It holds all the rows in memory, but never joins them, as Arrow's text ends at 2 GB."""
    tables = list(sort.keyed(*sort.spans(1)))
    starts = np.cumsum([0, *map(len, tables)])
    order = pc.sort_indices(pa.concat_tables(tables)[KEY]).to_numpy().astype(np.int64)
    for rows in np.array_split(order, len(tables)):
        homes = np.searchsorted(starts, rows, "right") - 1
        taken = [tables[home].take(rows[homes == home] - starts[home]) for home in np.unique(homes)]
        yield sort.store(pa.concat_tables(taken).sort_by(KEY))
