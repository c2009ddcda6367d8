"""Putting rows in a known order, through a temporary file.

DuckDB finds that order from the keys alone. To sort whole rows, it would hold more than 100,000 of
them at once, however wide they are.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

from prefixscore._export.rows import POSITION, JobRows


def reordered(rows: JobRows, positions: np.ndarray, spill: Path) -> pa.RecordBatchReader:
    """The rows that have these positions, in that order. A few are in memory at a time."""
    # Each lot that is read has a piece for each lot that is given, so a huge job needs larger ones.
    lot = max(2 * rows.rows_at_once, math.isqrt(len(positions) * rows.rows_at_once // 16))
    pieces, count = defaultdict(list), 0
    with pa.ipc.new_file(str(spill), rows.schema) as writer:
        for table in _in_lots(_ranked(rows, positions), lot):
            homes, firsts = np.unique(table[POSITION].to_numpy() // lot, return_index=True)
            for home, first, end in zip(homes, firsts, [*firsts[1:], len(table)], strict=True):
                for batch in table[first:end].to_batches():
                    writer.write_batch(batch)
                    pieces[home].append(count)
                    count += 1

    def batches() -> Iterator[pa.RecordBatch]:
        with pa.OSFile(str(spill)) as file:
            reader = pa.ipc.open_file(file)
            for home in sorted(pieces):
                table = pa.Table.from_batches(map(reader.get_batch, pieces[home]))
                yield from table.sort_by(POSITION).to_batches()

    return pa.RecordBatchReader.from_batches(rows.schema, batches())


def _ranked(rows: JobRows, positions: np.ndarray) -> Iterator[pa.RecordBatch]:
    """The wanted rows, each with its new position in place of its old one."""
    ranks, column = np.argsort(positions), rows.schema.get_field_index(POSITION)
    for batch in rows.batches() if len(positions) else ():
        own = batch[POSITION].to_numpy()
        found = ranks.take(np.searchsorted(positions, own, sorter=ranks), mode="clip")
        yield batch.set_column(column, POSITION, pa.array(found)).filter(positions[found] == own)


def _in_lots(batches: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.Table]:
    held, count = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        if (count := count + len(batch)) >= size:
            yield pa.Table.from_batches(held).sort_by(POSITION)
            held, count = [], 0
    if held:
        yield pa.Table.from_batches(held).sort_by(POSITION)
