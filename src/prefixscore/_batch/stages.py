"""A part's three stages: read, score, write. Its number and summary ride in table metadata."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from prefixscore._batch.inputs import Inputs, RowReader
from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder, part_name
from prefixscore._batch.summary import Summary, summarize
from prefixscore._model import ModelOptions
from prefixscore._scorer import Scorer
from prefixscore.tasks._task import Task

_PART, _SUMMARY = b"prefixscore.part", b"prefixscore.summary"


@dataclass(frozen=True)
class Plan:
    """A checked job: all that its stages need to know."""

    inputs: Inputs
    output: OutputFolder
    manifest: Manifest
    model: ModelOptions
    task: Task[Any]


class PartReader:
    """Takes a table with one part's number in `part`, and gives that part's rows."""

    def __init__(self, inputs: Inputs, manifest: Manifest) -> None:
        self._rows, self._manifest = RowReader(inputs), manifest

    def __call__(self, ticket: pa.Table) -> pa.Table:
        [part] = ticket["part"].to_pylist()
        table = self._rows.read(self._manifest.rows_of(part))
        return table.replace_schema_metadata({_PART: str(part)})


class PartScorer(Scorer):
    """A `Scorer` that also reports on each part. `on_start` is told a part's number first."""

    def __init__(
        self, model: ModelOptions, task: Task[Any], on_start: Callable[[int], None] | None = None
    ) -> None:
        super().__init__(task=task, **asdict(model))
        self._on_start = on_start

    def __call__(self, table: pa.Table) -> pa.Table:
        part, before, started = table.schema.metadata[_PART], asdict(self.stats), time.time()
        if self._on_start:
            self._on_start(int(part))
        table = super().__call__(table)
        summary = summarize(self._task, table)
        summary.tokens.update({name: n - before[name] for name, n in asdict(self.stats).items()})
        summary.mode, summary.mode_reason, summary.started = self.mode, self.mode_reason, started
        return table.replace_schema_metadata({_PART: part, _SUMMARY: json.dumps(vars(summary))})


def write_part(table: pa.Table, output: OutputFolder, job_id: str, parts: int) -> pa.Table:
    """Store a scored part, and give a receipt for `read_receipt`."""
    part = int(table.schema.metadata[_PART])
    output.write_part(part_name(part, parts), job_id, table)
    return pa.table({"part": [part], "summary": [table.schema.metadata[_SUMMARY]]})


def read_receipt(receipt: pa.Table) -> tuple[int, Summary]:
    [row] = receipt.to_pylist()
    return row["part"], Summary(**json.loads(row["summary"]))
