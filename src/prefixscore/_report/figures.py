"""A job's figures: those of its summary, and what only a second pass over its rows can tell."""

import heapq
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixscore._batch.summary import Line, result_lines, summary_document
from prefixscore._batch.totals import Totals, totals_of
from prefixscore._errors import UsageError
from prefixscore._options import check_options, option
from prefixscore._report.distribution import Distribution
from prefixscore._report.finished import FinishedJob
from prefixscore._report.labels import Confidences, Confusions
from prefixscore._report.observations import Observation, described, observe, value_name
from prefixscore._table.gold import GoldFormat
from prefixscore._table.rows import read_rows

_MOST_GROUPS = 1000

Figures = dict[str, Any]


@dataclass(frozen=True)
class ReportOptions:
    gold_column: str | None = option(None, help="The right answers. Default: the job's own.")
    gold_format: GoldFormat | None = option(None, help="How they are written. Default: the job's.")
    by: str | None = option(None, help="Also give the figures for each value of this column.")
    target_accuracy: float = option(0.95, help="Find the confidence that gives this accuracy.")
    rows: int = option(10, minimum=0, help="How many rows or labels each list shows.")

    def __post_init__(self) -> None:
        check_options(self)
        if not 0 < self.target_accuracy <= 1:
            raise UsageError(f"--target-accuracy is from 0 to 1, not {self.target_accuracy:g}")


class Leaders:
    """The rows that rank highest. Of equal ones, the earliest stay."""

    def __init__(self, count: int, rank: Callable[[float], float]) -> None:
        self._count, self._rank = count, rank
        self.rows: list[Figures] = []

    def offer(self, job: FinishedJob, table: pa.Table, found: Iterable[Observation]) -> None:
        is_full = self.rows and len(self.rows) == self._count
        bar = self._rank(self.rows[-1]["value"]) if is_full else -float("inf")
        better = (seen for seen in found if self._rank(seen.value) > bar)
        for seen in heapq.nlargest(self._count, better, lambda seen: self._rank(seen.value)):
            self.rows.append(described(job, table, seen))
        self.rows = heapq.nlargest(self._count, self.rows, lambda row: self._rank(row["value"]))


def figures_of(job: FinishedJob, options: ReportOptions) -> tuple[Figures, list[Line], FinishedJob]:
    """The figures as `--json` prints them, the job's own summary, and the settled job."""
    if options.by:
        job.check_column(options.by)
        for _ in _in_groups(job, options.by):  # too many are refused before the work begins
            pass
    totals = job.totals()
    figures = summary_document(job.task, totals)
    figures |= {"output": job.name, "task": job.manifest.task, "model": job.manifest.model}
    settled = job.settled(totals)
    figures |= _details(settled, options, figures["metrics"])
    if options.by:
        figures |= {"by": options.by, "groups": _groups(settled, options.by)}
    return figures, result_lines(job.task, totals), settled


def group_names(table: pa.Table, column: str) -> list[str]:
    cells = (row[column] for row in read_rows(table, [column]))
    return [
        c if isinstance(c, str) else json.dumps(c, ensure_ascii=False, default=str) for c in cells
    ]


def _details(job: FinishedJob, options: ReportOptions, metrics: Figures) -> Figures:
    """It also adds to `metrics`."""
    confusions, confidences = Confusions(), Confidences()
    highest, mistakes = Leaders(options.rows, float), Leaders(options.rows, float)
    lowest = Leaders(options.rows, lambda value: -value)
    with tempfile.TemporaryFile() as file:
        values = Distribution(file)
        for table in map(job.good_rows, job.batches()):
            found = list(observe(job, table))
            values.add([seen.value for seen in found])
            lowest.offer(job, table, found)
            highest.offer(job, table, found)
            if judged := [seen for seen in found if seen.gold]:
                confusions.add(judged)
                confidences.add(judged, job.added(table, "source_row").to_numpy())
                mistakes.offer(job, table, (seen for seen in judged if not seen.right))
        if not values.count:
            return {}
        ends = {"lowest": lowest.rows, "highest": highest.rows}
        details: Figures = {"values": {"name": value_name(job), **values.figures(), **ends}}

    if value_name(job) != "confidence":
        return details
    settings = job.manifest.settings
    if has_no_confidence := settings.get("top_k") == 1:  # the one candidate that is kept gets 1
        del details["values"]
    if "accuracy" not in metrics:
        return details
    is_fixed = bool(settings.get("candidates") or settings.get("questions"))
    details |= confusions.figures(options.rows, same_candidates=is_fixed)
    metrics["macro_f1"], details["mistakes"] = details.pop("macro_f1"), mistakes.rows
    if not has_no_confidence:
        metrics.setdefault("calibration_error", confidences.calibration_error)
        details |= {"calibration": confidences.calibration(), "coverage": confidences.coverage()}
        details["automation"] = confidences.automation(options.target_accuracy)
    return details


def _in_groups(job: FinishedJob, column: str) -> Iterable[tuple[str, pa.Table, list[int]]]:
    seen: set[str] = set()
    for table in job.batches():
        members = defaultdict(list)
        for row, name in enumerate(group_names(table, column)):
            members[name].append(row)
        if len(seen := seen | members.keys()) > _MOST_GROUPS:
            raise UsageError(f"--by takes {_MOST_GROUPS:,} groups at most; {column!r} has more")
        yield from ((name, table, rows) for name, rows in members.items())


def _groups(job: FinishedJob, column: str) -> Figures:
    groups: dict[str, Totals] = defaultdict(Totals)
    for name, table, rows in _in_groups(job, column):
        groups[name].add(totals_of(job.task, table.take(rows)))
    documents = {name: summary_document(job.task, groups[name]) for name in sorted(groups)}
    kept = "rows", "failed", "metrics"
    return {name: {key: own[key] for key in kept} for name, own in documents.items()}
