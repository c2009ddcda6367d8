from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from prefixscore._inputs.formats.shard import BATCH_ROWS, Shard, Wanted, from_row
from prefixscore._inputs.locations import Location

_BATCH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class ParquetShard(Shard):
    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        with location.fs.open_input_file(location.path) as source:
            # Buffered reads, so that a huge row group is never in memory at once.
            file = pq.ParquetFile(
                source, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
            )
            for group in range(file.num_row_groups):
                rows = file.metadata.row_group(group).num_rows
                if start >= rows:
                    start -= rows
                    continue
                size = file.metadata.row_group(group).total_byte_size  # images make rows large
                at_once = min(BATCH_ROWS, _BATCH_BYTES * rows // (size + 1) + 1)
                batches = file.iter_batches(at_once, [group], use_threads=False)
                yield from from_row(batches, start, self.schema.names)
                start = 0


def scan_parquet(location: Location, wanted: Wanted) -> Shard:
    with location.fs.open_input_file(location.path) as source:
        file = pq.ParquetFile(source)
        schema, metadata = file.schema_arrow, file.metadata
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    return ParquetShard(
        rows=metadata.num_rows,
        schema=wanted.renamed(schema),
        decoded_bytes=sum(group.total_byte_size for group in groups),
    )
