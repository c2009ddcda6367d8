"""A part's two stages: it is read, then it is scored and stored."""

import json
import time
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from prefixscore._batch.inputs import Inputs, RowReader
from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder
from prefixscore._batch.summary import Summary, summarize
from prefixscore._model import ModelOptions
from prefixscore._scorer import Scorer
from prefixscore.tasks._task import Task

_PART = b"prefixscore.part"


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
    """A `Scorer` that stores each part before it takes the next, and gives a receipt for it.

    With a separate writing stage, scored parts would queue up in memory, for a crash to lose.
    """

    def __init__(
        self, model: ModelOptions, task: Task[Any], output: OutputFolder, manifest: Manifest
    ) -> None:
        super().__init__(task=task, **asdict(model))
        self._output, self._manifest = output, manifest

    def __call__(self, table: pa.Table) -> pa.Table:
        part, before, started = part_of(table), asdict(self.stats), time.time()
        table = super().__call__(table)
        self._output.write_part(self._manifest, part, table)
        summary = summarize(self._task, table)
        summary.tokens.update({name: n - before[name] for name, n in asdict(self.stats).items()})
        summary.mode, summary.mode_reason, summary.started = self.mode, self.mode_reason, started
        return pa.table({"part": [part], "summary": [json.dumps(vars(summary))]})


def part_of(table: pa.Table) -> int:
    return int(table.schema.metadata[_PART])


def read_receipt(receipt: pa.Table) -> tuple[int, Summary]:
    [row] = receipt.to_pylist()
    return row["part"], Summary(**json.loads(row["summary"]))
