"""A finished job's rows as an Arrow stream, which can be read any number of times."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import CONFIDENCE, confidences, value_name
from prefixscore._table.schema import retyped

POSITION = "__prefixscore_position__"
"""A column with each row's place in the whole input."""
_BYTES_AT_ONCE, _MOST_ROWS_AT_ONCE = 4 << 20, 8192
_FOR_DUCKDB = {pa.float16().id: pa.float32()}


class JobRows:
    def __init__(self, job: FinishedJob, *, keep_failed: bool) -> None:
        self.job, self._keep_failed = job, keep_failed
        self.failure: BaseException | None = None
        """What stopped a stream. Its reader gets only the text of that."""
        self.confidence: str | None = None
        """The column of the pick's probability, if the job has one."""
        if value_name(job) == CONFIDENCE:
            self.confidence, taken = CONFIDENCE, set(map(str.lower, job.columns))
            while self.confidence in taken:
                self.confidence = f"pick_{self.confidence}"
        first = next(job.batches())
        self.schema = pa.schema(retyped(f, _FOR_DUCKDB) for f in self._extended(first).schema)
        self.rows_at_once = min(_BYTES_AT_ONCE * len(first) // first.nbytes + 1, _MOST_ROWS_AT_ONCE)

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any:
        reader = pa.RecordBatchReader.from_batches(self.schema, self.batches())
        return reader.__arrow_c_stream__(requested_schema)

    def batches(self) -> Iterator[pa.RecordBatch]:
        try:
            for table in self.job.batches():
                table = self._extended(table if self._keep_failed else self.job.good_rows(table))
                yield from (
                    table if table.schema == self.schema else table.cast(self.schema)
                ).to_batches()
        except (Exception, KeyboardInterrupt) as error:
            self.failure = error
            raise

    def _extended(self, table: pa.Table) -> pa.Table:
        positions = pa.array(self.job.row_numbers(table), pa.int64())
        if self.confidence:
            table = table.append_column(self.confidence, confidences(self.job, table))
        return table.append_column(POSITION, positions)
