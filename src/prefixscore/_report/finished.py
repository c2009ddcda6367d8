"""A finished job, opened without its model, and read a batch at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefixscore import tasks
from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import SUCCESS, SUMMARY, OutputFolder
from prefixscore._batch.summary import FORMAT_VERSION
from prefixscore._batch.totals import Totals, totals_of
from prefixscore._errors import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._table.column_names import find_column
from prefixscore._table.gold import chosen_formats
from prefixscore._table.task import Task
from prefixscore.tasks._rerank.quality import counts_from_one

_TASKS = {getattr(tasks, n).name: getattr(tasks, n) for n in tasks.__all__ if n != "Task"}
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class FinishedJob:
    name: str
    output: OutputFolder
    manifest: Manifest
    task: Task[Any]
    measure: str | None = None
    """The column to read in place of the task's usual one."""

    @staticmethod
    def open(name: str) -> "FinishedJob":
        output = OutputFolder(parse_location(name))
        if (manifest := output.read_manifest()) is None:
            raise UsageError(f"{output.location} is not the OUTPUT of a job: it has no manifest")
        if SUCCESS not in output.names():
            raise UsageError(f"the job in {output.location} is unfinished; run its command again")
        summary = output.read_json(SUMMARY) or {}
        if (version := summary.get("format_version", 1)) > FORMAT_VERSION:
            raise UsageError(
                f"{SUMMARY} has format version {version}; a newer prefixscore wrote it"
            )
        kind = _TASKS.get(manifest.task, _OtherTask)
        settings = manifest.settings | {"head": None}  # that one is a digest, not a folder
        settings |= {
            key: summary[key] for key in ("gold_column", "gold_format") if summary.get(key)
        }
        task = kind(**{f.name: settings[f.name] for f in fields(kind) if f.name in settings})
        shown = name if output.location.is_local else str(output.location)  # with no credentials
        return FinishedJob(shown, output, manifest, task)

    @property
    def gold_column(self) -> str | None:
        return getattr(self.task, "gold_column", None)

    def judged_by(self, column: str | None, gold_format: str | None) -> "FinishedJob":
        """With this gold in place of the job's own."""
        given = {"gold_column": column, "gold_format": gold_format}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value}
        for name in changes:
            if not hasattr(self.task, name):
                raise UsageError(f"a {self.manifest.task} job takes no --{name.replace('_', '-')}")
        if column:
            self.check_column(column)
        return replace(self, task=replace(self.task, **changes))

    def settled(self, totals: Totals) -> "FinishedJob":
        """With the gold format that fits the whole job, so that no group reads it another way."""
        if isinstance(self.task, tasks.RerankTask) and counts_from_one(totals.tally):
            return replace(self, task=replace(self.task, gold_column=None))
        if not (asked := getattr(self.task, "gold_format", None)):
            return self
        return self.judged_by(None, chosen_formats(asked, totals.tally)[0])

    def check_column(self, name: str) -> None:
        with self.output.open_part(self.manifest, 0) as part:
            names = part.schema_arrow.names
        if not find_column(name, names):
            listed = ", ".join(map(repr, names))
            raise UsageError(f"{self.name} has no column {name!r}; it has {listed}")

    def batches(self, parts: Iterable[int] | None = None) -> Iterator[pa.Table]:
        for number in range(self.manifest.parts) if parts is None else parts:
            with self.output.open_part(self.manifest, number) as part:
                for batch in part.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    yield pa.Table.from_batches([batch])

    def totals(self) -> Totals:
        totals = Totals()
        for table in self.batches():
            totals.add(totals_of(self.task, table))
        return totals

    def added(self, table: pa.Table, name: str) -> pa.ChunkedArray:
        """One of the columns that the job added."""
        return table[self.task.column_prefix + name]

    def good_rows(self, table: pa.Table) -> pa.Table:
        return table.filter(pc.is_null(self.added(table, "error")))


@dataclass(frozen=True, kw_only=True)
class _OtherTask(Task[Any]):
    """Stands in for a user's own task, of which only the rows and failures can be counted."""

    def required_columns(self) -> list[tuple[str, ...]]:
        return []

    def result_fields(self) -> list[pa.Field]:
        return []

    def prepare(self, model: Any, rows: Any) -> Any:
        raise NotImplementedError

    run = prepare
