import logging
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from prefixscore._batch.store.summary import aligned, read_summary
from prefixscore._errors import RunError, UsageError
from prefixscore._export.query import ExportOptions, explained, quoted, selected
from prefixscore._export.rows import JobRows
from prefixscore._export.target import check_target, replacing
from prefixscore._export.writers import WRITERS, Written
from prefixscore._inputs.locations import Location, parse_location
from prefixscore._labels.trec import DOCUMENT_IDS, QUERY_ID
from prefixscore._report.finished import FinishedJob

_log = logging.getLogger(__name__)
_MEMORY = "48MB", "192MB", "768MB", "3GB", "12GB"
"""What DuckDB may use. It gets the next only if the SQL cannot do with that, by spilling."""


@dataclass(frozen=True, kw_only=True)
class Exported:
    """What `export` wrote. As text, it is what the command line prints."""

    file: str
    rows: int
    """Those that were written. In a TREC run, each is a query."""
    total: int
    """All the job's rows."""
    failed: int
    """The failed rows that were left out."""
    guarded: int
    """The CSV cells that a spreadsheet would have run."""

    def __str__(self) -> str:
        lines = [("Rows", f"{self.rows:,} written, from a job of {self.total:,}")]
        if self.failed:
            lines.append(("Left out", f"{self.failed:,} failed; --keep-failed writes those too"))
        if self.guarded:
            what = "that a spreadsheet would run, with a ' in front"
            lines.append(("Guarded", f"{self.guarded:,} cell{'s' * (self.guarded > 1)} {what}"))
        return aligned([*lines, ("File", self.file)])


def export(
    output: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    where: str | None = None,
    order_by: str | None = None,
    columns: str | Sequence[str] | None = None,
    limit: int | None = None,
    keep_failed: bool = False,
) -> Exported:
    """Write a finished job as one .csv, .jsonl, .parquet or .trec file, as the command does."""
    listed = columns if columns is None or isinstance(columns, str) else ", ".join(columns)
    options = ExportOptions(where, order_by, listed, limit, keep_failed)
    target = parse_location(os.fspath(file))
    if (suffix := os.path.splitext(target.path)[1].lower()) not in WRITERS:
        raise UsageError(f"cannot write {target}: its name must end in one of {', '.join(WRITERS)}")
    job = FinishedJob.open(os.fspath(output))
    check_target(target, job)
    if suffix == ".trec":
        options = replace(options, columns=_run_columns(job, options))
    failed = 0 if keep_failed else _failed_rows(job)
    rows, guarded = _write(JobRows(job, keep_failed=keep_failed), options, target, suffix)
    total = job.manifest.rows
    return Exported(file=str(target), rows=rows, total=total, failed=failed, guarded=guarded)


def _write(rows: JobRows, options: ExportOptions, target: Location, suffix: str) -> Written:
    for memory in _MEMORY:
        with (
            suppress(MemoryError),
            selected(rows, options, memory) as selection,
            replacing(target) as file,
            explained(rows, options),
        ):
            return WRITERS[suffix](selection, file)
    raise RunError(f"cannot export: it needs more than {_MEMORY[-1]} of memory")


def _failed_rows(job: FinishedJob) -> int:
    stored = read_summary(job.output, job.manifest).get("failed")
    return job.only_counted().totals.failures.total() if stored is None else stored


def _run_columns(job: FinishedJob, options: ExportOptions) -> str:
    if job.manifest.task != "rerank":
        raise UsageError(f"only a rerank job makes a TREC run, and this is {job.manifest.task}")
    if options.columns is not None or options.keep_failed:
        raise UsageError("a TREC run has fixed columns, so it takes no --columns or --keep-failed")
    relevance, row = (quoted(job.task.column_prefix + name) for name in ("relevance", "source_row"))
    numbered = {QUERY_ID: row, DOCUMENT_IDS: f"range(len({relevance}))"}
    if QUERY_ID not in job.columns and len(job.manifest.inputs) > 1:
        raise UsageError(f"a TREC run of several input files needs their column {QUERY_ID!r}")
    if lacking := [name for name in numbered if name not in job.columns]:
        _log.warning("The rows have no %s, so the run has numbers from 0.", " or ".join(lacking))
    return ", ".join(
        [*(own if name in lacking else name for name, own in numbered.items()), relevance]
    )
