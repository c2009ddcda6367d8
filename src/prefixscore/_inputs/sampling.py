"""`--sample`: seeded picks from a whole input, which then read as an input of their own."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._inputs.formats.parquet import ParquetShard
from prefixscore._inputs.formats.shard import Shard
from prefixscore._inputs.locations import Location

_WORTH_A_SEEK = 1 << 16


@dataclass(frozen=True, kw_only=True, eq=False)
class SampledShard(Shard):
    whole: Shard
    picks: np.ndarray
    """Rising numbers of rows in `whole`."""
    first_row: int
    """Where the file starts among all the rows that were drawn from."""
    source_row: str
    """The column that keeps each row's number in its file."""

    @staticmethod
    def of(whole: Shard, picks: np.ndarray, first_row: int, source_row: str) -> "SampledShard":
        return SampledShard(
            rows=len(picks),
            schema=whole.schema,
            decoded_bytes=whole.decoded_bytes * len(picks) // whole.rows,
            encoding=whole.encoding,
            whole=whole,
            picks=picks,
            first_row=first_row,
            source_row=source_row,
        )

    def described(self) -> dict[str, Any]:
        digest = hashlib.sha256(self.picks.astype("<i8").tobytes()).hexdigest()[:16]
        drawn = {"rows": self.rows, "first_row": self.first_row, "sample": digest}
        return self.whole.described() | drawn

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        left, can_seek = self.picks[start:], isinstance(self.whole, ParquetShard)
        position = int(left[0])
        tables = self.whole.read(location, position)
        while len(left):
            if can_seek and left[0] - position > _WORTH_A_SEEK:
                tables = self.whole.read(location, position := int(left[0]))
            table = next(tables)
            here, left = np.split(left, [np.searchsorted(left, position + len(table))])
            if len(here):  # by slices, since Arrow cannot take from every type
                found = pa.concat_tables(table.slice(row - position, 1) for row in here.tolist())
                if self.source_row not in found.column_names:
                    found = found.append_column(self.source_row, [here])
                yield found.combine_chunks()
            position += len(table)
