"""A part's two stages: it is read, then it is scored and stored."""

import gc
import pickle
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import datetime
from functools import partial
from typing import Any

import pyarrow as pa

from prefixscore._batch.store.images import as_footer
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder
from prefixscore._batch.store.totals import Totals, totals_of
from prefixscore._inputs.images import Seen, noting_reads
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._labels.asking.sampled import SampledTotals
from prefixscore._model import ModelOptions
from prefixscore._scorer import Scorer
from prefixscore._table.run import run_table
from prefixscore._table.schedules import Overlapped
from prefixscore._table.task import Task

_PACKED = pa.large_binary()


@dataclass(frozen=True)
class Plan:
    """A checked job: all that its stages need to know."""

    inputs: Inputs
    output: OutputFolder
    manifest: Manifest
    model: ModelOptions
    task: Task[Any]


class PartReader:
    """Takes a table with one part's number in `part`, and gives that part as a parcel.

    A parcel is a table of one row, which holds all of the part's rows. Ray Data regroups rows on
    their way to a GPU, but it cannot split or merge a batch of one.
    """

    def __init__(self, inputs: Inputs, manifest: Manifest) -> None:
        self._rows, self._manifest = RowReader(inputs), manifest

    def __call__(self, ticket: pa.Table) -> pa.Table:
        table = self._rows.read(self._manifest.rows_of(part_of(ticket)))
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        # `pa.array` would never let go of a memoryview, and bytes would be one more copy.
        packed = sink.getvalue()
        buffers = [None, pa.array([0, packed.size], pa.int64()).buffers()[1], packed]
        return ticket.append_column("rows", pa.Array.from_buffers(_PACKED, 1, buffers))


class PartScorer(Scorer):
    """A `Scorer` that stores each part itself, and gives a receipt for it. Threads may share it.

    With a separate writing stage, scored parts would queue up in memory, for a crash to lose.
    """

    def __init__(
        self,
        model: ModelOptions,
        task: Task[Any],
        output: OutputFolder,
        manifest: Manifest,
        *,
        parts_at_once: int,
        settle_dtype: Callable[[str], Manifest],
    ) -> None:
        """`settle_dtype` is the output's, called for one of the job's actors at a time."""
        load: Any = partial(super().__init__, task=task, **asdict(model))
        if manifest.dtype == "half":  # another actor may have chosen since the job began
            manifest = output.settle_dtype()
        load(dtype=manifest.dtype)
        if manifest.dtype == "half":
            manifest = settle_dtype(self.info.dtype)
        if manifest.dtype != self.info.dtype:  # near the limit, unlike GPUs may choose differently
            del self._model
            gc.collect()
            load(dtype=manifest.dtype)
        if parts_at_once > 1:  # a rehearsal too
            self._schedule = Overlapped()
        self._output, self._manifest = output, manifest
        self._model.job_began = datetime.fromisoformat(manifest.began) if manifest.began else None
        self._reported: Counter[str] = Counter()
        self._reporting = threading.Lock()

    def __call__(self, parcel: pa.Table) -> pa.Table:  # type: ignore[override]
        part, started = part_of(parcel), time.time()
        rows, seen = pa.ipc.open_stream(parcel["rows"][0].as_buffer()).read_all(), Seen()
        table = run_table(noting_reads(self._task, seen), self._model, rows, self._schedule)
        if not isinstance(self._task, SampledTotals):  # which precedes the job's parts
            self._output.write_part(self._manifest, part, table, as_footer(seen))
        totals = totals_of(self._task, table)
        totals.method, totals.started = self._model.method, started
        totals.notes = self._model.notes
        with self._reporting:
            totals.tokens = Counter(asdict(self.stats)) - self._reported
            self._reported += totals.tokens
        return pa.table({"part": [part], "totals": pa.array([pickle.dumps(totals)], _PACKED)})


def part_of(table: pa.Table) -> int:
    """The number on a ticket, a parcel or a receipt."""
    [part] = table["part"].to_pylist()
    return part


def read_receipt(receipt: pa.Table) -> tuple[int, Totals]:
    return part_of(receipt), pickle.loads(receipt["totals"][0].as_py())
