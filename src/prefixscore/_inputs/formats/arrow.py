"""Arrow's file format, which is Feather's, and its stream format, in which `datasets` saves."""

from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from prefixscore._inputs.formats.shard import Shard, Wanted, from_row
from prefixscore._inputs.locations import Location


@dataclass(frozen=True, kw_only=True)
class ArrowShard(Shard):
    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        return from_row(_batches(location), start, self.schema.names)


def scan_arrow(location: Location, wanted: Wanted) -> Shard:
    rows, size, schema = 0, 0, pa.schema([])
    for batch in _batches(location):
        rows, size, schema = rows + len(batch), size + batch.nbytes, batch.schema
    return ArrowShard(rows=rows, schema=wanted.renamed(schema), decoded_bytes=size)


def _batches(location: Location) -> Iterator[pa.RecordBatch]:
    with location.fs.open_input_file(location.path) as source:
        is_file = source.read(6) == b"ARROW1"
        source.seek(0)
        if is_file:
            file = pa.ipc.open_file(source)
            yield from map(file.get_batch, range(file.num_record_batches))
        else:
            yield from pa.ipc.open_stream(source)
