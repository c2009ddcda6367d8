"""A finished job, opened without its model, and read a batch at a time."""

import posixpath
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefixscore import tasks
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import SUCCESS, OutputFolder
from prefixscore._batch.store.summary import read_summary
from prefixscore._batch.store.totals import Totals, totals_of
from prefixscore._errors import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._labels.gold_task import GOLD_OPTIONS, WITH_GOLD, GoldTask
from prefixscore._options import flag
from prefixscore._table.column_names import find_column
from prefixscore._table.task import Task

_TASKS = {getattr(tasks, n).name: getattr(tasks, n) for n in tasks.__all__ if n != "Task"}
_ROWS_AT_ONCE = 2048


@dataclass(frozen=True)
class FinishedJob:
    name: str
    output: OutputFolder
    manifest: Manifest
    task: Task[Any]
    measure: str | None = None
    """What to read of each row in place of the task's usual number."""
    extended: Callable[[pa.Table], pa.Table] | None = None
    """Adds to each batch the gold that another job lends."""

    @staticmethod
    def open(name: str) -> "FinishedJob":
        output = OutputFolder(parse_location(name))
        if (manifest := output.read_manifest()) is None:
            raise UsageError(f"{output.location} is not the OUTPUT of a job: it has no manifest")
        if SUCCESS not in output.names():
            raise UsageError(f"the job in {output.location} is unfinished; run its command again")
        summary = read_summary(output, manifest)
        kind = _TASKS.get(manifest.task, _CountedTask)
        settings = manifest.task_settings | {"head": None}  # that one is a digest, not a folder
        settings |= {key: summary[key] for key in GOLD_OPTIONS if summary.get(key)}
        task = kind(**{f.name: settings[f.name] for f in fields(kind) if f.name in settings})
        shown = name if output.location.is_local else str(output.location)  # with no credentials
        return FinishedJob(shown, output, manifest, task)

    @property
    def gold_column(self) -> str | None:
        return getattr(self.task, "gold_column", None)

    @property
    def has_gold(self) -> bool:
        """A question may hold its own."""
        is_decide = isinstance(self.task, tasks.DecideTask)
        return bool(self.gold_column) or (is_decide and self.totals.tally[WITH_GOLD] > 0)

    def is_set_like(self, other: "FinishedJob", *settings: str) -> bool:
        """An option that is newer than a manifest is absent there, which means off."""
        ours, theirs = self.manifest.task_settings, other.manifest.task_settings
        return all((ours.get(name) or None) == (theirs.get(name) or None) for name in settings)

    def read_the_files_of(self, other: "FinishedJob") -> bool:
        files = [[(f["sha256"], f["rows"]) for f in job.manifest.inputs] for job in (self, other)]
        return files[0] == files[1] and self.is_set_like(other, "format", "split", "no_header")

    def judged_by(self, **gold: Any) -> "FinishedJob":
        """With these gold flags in place of its own. How a column is read goes with the column."""
        given = {name: value for name, value in gold.items() if value}
        for name in given:
            if not hasattr(self.task, name):
                raise UsageError(f"a {self.manifest.task} job takes no {flag(name)}")
        if given.get("gold_column") == self.gold_column:
            given.pop("gold_column", None)
        if not given:
            return self
        if column := given.get("gold_column"):
            self.check_column(column)
        elif not self.has_gold:
            raise UsageError(f"{flag(next(iter(given)))} needs --gold-column")
        given = {"gold_format": "auto", "gold_labels": None} | given
        return replace(self, task=replace(self.task, **given))

    def only_counted(self) -> "FinishedJob":
        """With no figure but its rows and failures."""
        return replace(self, task=_CountedTask(column_prefix=self.task.column_prefix))

    @cached_property
    def totals(self) -> Totals:
        totals, squares, rows = Totals(), 0, self.manifest.rows
        # A sorted part with no checksum has nothing to show that it is not a copy of another.
        is_sorted = self.manifest.settings.get("group_prefixes")
        may_repeat = is_sorted and not self.manifest.has_checksums
        for table in self.batches():
            totals.add(totals_of(self.task, table))
            if may_repeat:
                squares += sum((number + 1) ** 2 for number in self.row_numbers(table))
        if may_repeat and 6 * squares != rows * (rows + 1) * (2 * rows + 1):
            raise UsageError(
                f"a part of {self.name} is a copy of another; run the job again with --overwrite"
            )
        return totals

    @property
    def has_accuracy(self) -> bool:
        return "accuracy" in self.task.metrics(self.totals.tally)

    @cached_property
    def settled(self) -> "FinishedJob":
        """With the gold format that fits the whole job, so that no group reads it another way."""
        if isinstance(self.task, tasks.RerankTask) and not self.task.metrics(self.totals.tally):
            return replace(self, task=replace(self.task, gold_column=None, gold_labels=None))
        if isinstance(self.task, GoldTask):
            return replace(self, task=self.task.settled(self.totals.tally))
        return self

    def check_column(self, name: str) -> None:
        if not find_column(name, self.columns):
            listed = ", ".join(map(repr, self.columns))
            raise UsageError(f"{self.name} has no column {name!r}; it has {listed}")

    @cached_property
    def columns(self) -> list[str]:
        with self.output.open_part(self.manifest, 0) as part:
            return list(part.schema_arrow.names)

    def batches(self) -> Iterator[pa.Table]:
        for number in range(self.manifest.parts):
            with self.output.open_part(self.manifest, number) as part:
                for batch in part.iter_batches(_ROWS_AT_ONCE, use_threads=False):
                    table = pa.Table.from_batches([batch])
                    yield self.extended(table) if self.extended else table

    def added(self, table: pa.Table, name: str) -> pa.ChunkedArray:
        """One of the columns that the job added."""
        return table[self.task.column_prefix + name]

    def good_rows(self, table: pa.Table) -> pa.Table:
        return table.filter(pc.is_null(self.added(table, "error")))

    def row_numbers(self, table: pa.Table) -> list[int]:
        """Where each row is in the whole input."""
        inputs = self.manifest.inputs
        read = [0, *accumulate(file["rows"] for file in inputs)]
        starts = np.array([file.get("first_row", read[n]) for n, file in enumerate(inputs)])
        files = pc.index_in(self.added(table, "source_file"), pa.array(f["path"] for f in inputs))
        return (starts[files.to_numpy()] + self.added(table, "source_row").to_numpy()).tolist()

    def row_name(self, file: str, row: int) -> str:
        """With as much of its file's path as tells the files apart."""
        if len(paths := [one["path"] for one in self.manifest.inputs]) == 1:
            return f"row {row}"
        return f"row {row} of {file[posixpath.commonprefix(paths).rfind('/') + 1 :]}"


@dataclass(frozen=True, kw_only=True)
class _CountedTask(Task[Any]):
    """Only rows and failures are counted. It also stands in for a user's own task."""

    def required_columns(self) -> list[tuple[str, ...]]:
        return []

    def result_fields(self) -> list[pa.Field]:
        return []

    def prepare(self, model: Any, rows: Any) -> Any:
        raise NotImplementedError

    run = prepare
