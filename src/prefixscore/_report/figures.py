"""A job's figures: those of its summary, and what only a second pass over its rows can tell."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._batch.store.summary import summary_document
from prefixscore._batch.store.totals import Totals, totals_of
from prefixscore._errors import UsageError
from prefixscore._labels.confusions import Confusions
from prefixscore._labels.gold import GoldFormat
from prefixscore._labels.gold_task import GOLD_OPTIONS, GoldTask
from prefixscore._labels.metrics import Calibration
from prefixscore._labels.tags import tags_of
from prefixscore._labels.threshold import Thresholds
from prefixscore._options import Options, option
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import cell_text, described, observe, value_name
from prefixscore._report.scratch import scratch_file
from prefixscore._table.rows import read_rows

FORMAT_VERSION = 2
"""Of what `--json` prints. Version 1 measured its threshold on half of the rows."""
QUANTILES = 0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1
_MOST_GROUPS, _BARS, _DIGITS_OF_A_HEAD = 1000, 24, 8

Figures = dict[str, Any]


@dataclass(frozen=True)
class ReportOptions(Options):
    gold_column: str | None = option(None, help="The right answers. Default: the job's own.")
    gold_format: GoldFormat | None = option(None, help="How they are written. Default: the job's.")
    gold_labels: Sequence[str] | None = option(
        None, help="Each candidate's gold value, in order. Default: the job's."
    )
    gold_from: str | None = option(
        None, help="Judge all jobs by the gold of this one: first, second, or its OUTPUT."
    )
    by: str | None = option(None, help="Also give the figures for each value of this column.")
    target_accuracy: float = option(0.95, help="Find the confidence that gives this accuracy.")
    rows: int = option(10, minimum=0, help="How many rows or labels each list shows.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_accuracy <= 1:
            raise UsageError(f"--target-accuracy is from 0 to 1, not {self.target_accuracy:g}")

    @property
    def gold(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in GOLD_OPTIONS}


class Leaders:
    """The rows that rank highest. Of equal ones, the earliest stay."""

    def __init__(self, count: int, rank: Callable[[Any], float]) -> None:
        self._count, self._rank = count, rank
        self._ranked: list[tuple[float, Figures]] = []

    def offer(self, found: Iterable[Any], describe: Callable[[Any], Figures]) -> None:
        """Describing is slow, so it is done only for those that lead."""
        is_full = self._ranked and len(self._ranked) == self._count
        bar = self._ranked[-1][0] if is_full else -float("inf")
        better = heapq.nlargest(self._count, (f for f in found if self._rank(f) > bar), self._rank)
        self._ranked += [(self._rank(one), describe(one)) for one in better]
        self._ranked = heapq.nlargest(self._count, self._ranked, lambda one: one[0])

    @property
    def rows(self) -> list[Figures]:
        return [row for _, row in self._ranked]


def figures_of(job: FinishedJob, options: ReportOptions) -> Figures:
    """The figures as `--json` prints them."""
    if options.by:
        job.check_column(options.by)
        for _ in _in_groups(job, options.by):  # too many are refused before the work begins
            pass
    manifest, head = job.manifest, job.manifest.settings.get("head")
    figures: Figures = summary_document(job.task, job.totals) | {
        "format_version": FORMAT_VERSION,
        "output": job.name,
        "task": manifest.task,
        "model": manifest.model,
        "adapter": manifest.adapter,
        "head": head and head.removeprefix("sha256:")[:_DIGITS_OF_A_HEAD],
    }
    figures |= _details(job.settled, options, figures["metrics"])
    if "micro_f1" in figures["metrics"]:
        figures["multi_labels"] = _multi_labels(job)
    if options.by:
        figures |= {"by": options.by, "groups": _groups(job.settled, options.by)}
    return figures


def group_names(table: pa.Table, column: str) -> list[str]:
    return [cell_text(row[column]) for row in read_rows(table, [column])]


def _details(job: FinishedJob, options: ReportOptions, metrics: Figures) -> Figures:
    """It also adds to `metrics`."""
    confusions, calibration, thresholds = Confusions(), Calibration(), Thresholds()
    highest, mistakes = (Leaders(options.rows, lambda seen: seen.value) for _ in range(2))
    lowest, name = Leaders(options.rows, lambda seen: -seen.value), value_name(job)
    details: Figures = {}
    with scratch_file() as path, path.open("w+b") as file:
        for table in map(job.good_rows, job.batches()):
            found, describe = list(observe(job, table)), partial(described, job, table)
            file.write(np.array([seen.value for seen in found], float).tobytes())
            lowest.offer(found, describe)
            highest.offer(found, describe)
            if judged := [seen for seen in found if seen.has_gold]:
                columns = zip(*((seen.value, seen.right, seen.row) for seen in judged), strict=True)
                confidences, right, rows = map(np.array, columns)
                confusions.add(judged)
                calibration.add(confidences, right)
                thresholds.add(confidences, right, rows)
                mistakes.offer((seen for seen in judged if not seen.right), describe)
        if name and file.tell():
            ends = {"lowest": lowest.rows, "highest": highest.rows}
            details["values"] = {"name": name, **_spread(np.memmap(file, float)), **ends}

    if not calibration.bins():
        return details
    if confusions.picks:
        details |= confusions.figures(options.rows)
        for key in ("macro_f1", "majority_macro_f1"):  # those of `multi` questions come first
            metrics.setdefault(key, details.pop(key))
    details["mistakes"] = mistakes.rows
    if name:
        metrics.setdefault("calibration_error", calibration.error())
        details |= {"calibration": calibration.bins(), "coverage": thresholds.coverage()}
        details["automation"] = thresholds.automation(options.target_accuracy)
    return details


def _multi_labels(job: FinishedJob) -> list[Figures]:
    """The weakest first."""
    assert isinstance(job.task, GoldTask)
    tags = sorted(tags_of(job.task.verdict(job.totals.tally).sums), key=lambda tag: tag.f1)
    return [
        ({"question_text": tag.question} if tag.question else {})
        | {"label": tag.label, "gold": tag.gold, "picked": tag.said, "f1": tag.f1}
        for tag in tags
    ]


def _spread(values: np.ndarray) -> Figures:
    """`values` may be larger than memory, so they are reordered in place and never copied."""
    quantiles = np.quantile(values, QUANTILES, overwrite_input=True).tolist()
    counts, edges = np.histogram(values, np.linspace(quantiles[0], quantiles[-1], _BARS + 1))
    return {
        "count": len(values),
        "mean": float(values.mean()),
        "quantiles": dict(zip(map(str, QUANTILES), quantiles, strict=True)),
        "histogram": {"edges": edges.tolist(), "counts": counts.tolist()},
    }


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
