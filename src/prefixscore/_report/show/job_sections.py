"""The sections of a report on one job."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any

from prefixscore._batch.store.summary import EARLIER_RULES, result_lines
from prefixscore._labels.summary import FIGURES, figure_lines
from prefixscore._options import flag
from prefixscore._report.figures import Figures
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import CONFIDENCE, NDCG
from prefixscore._report.show.charts import Bars, Curve, Intervals
from prefixscore._report.show.sections import (
    Section,
    number,
    percent,
    span,
    table_of,
    table_of_rows,
)
from prefixscore.tasks import ScoreTask

_HEADINGS = {
    "ndcg_at_10": "nDCG@10",
    "mrr": "MRR",
    "first_stage_ndcg_at_10": "nDCG@10 as listed",
    "first_stage_mrr": "MRR as listed",
}
_NOT_IN_GROUPS = {"accuracy_low", "accuracy_high", "judged", *(f"majority_{k}" for k in FIGURES)}
_LONGEST_SETTING = 80
_POSITIONS = "a label is a candidate's position, from 0."
_LABEL_NOTES = {
    "positions": f"The candidates differ from row to row, so {_POSITIONS}",
    "both": f"Where a question's candidates differ from row to row, {_POSITIONS}",
}


def overview(job: FinishedJob, figures: Figures, jobs: Sequence[FinishedJob] = ()) -> Section:
    parts = [f"{figures['task']} with {figures['model']}"]
    parts += [f"the {name} {figures[name]}" for name in ("adapter", "head") if figures[name]]
    lines = [("Job", " and ".join(parts))]
    if own := dict.fromkeys(text for other in jobs for text in _own_settings(job, other)):
        lines.append(("Unlike the other" if len(jobs) == 2 else "Unlike others", ", ".join(own)))
    if not job.manifest.is_current:
        lines.append(EARLIER_RULES)
    lines += result_lines(job.task, job.totals)
    lines += [line for line in figure_lines(figures["metrics"]) if line[0] not in dict(lines)]
    if isinstance(job.task, ScoreTask) and not job.gold_column:
        lines.append(("Accuracy", "not known; --gold-column names the right answers"))
    return Section(figures["output"], lines)


def job_sections(figures: Figures, shown: int) -> Iterator[Section]:
    if "coverage" in figures:
        yield _automation(figures)
        yield _calibration(figures["calibration"])
    if "groups" in figures:
        yield _groups(figures["by"], figures["groups"])
    if "labels" in figures:
        yield from _labels(figures, shown)
    if tags := figures.get("multi_labels"):
        yield _weakest("Weakest labels of multi questions", tags[:shown])
    if "mistakes" in figures:
        yield from _mistakes(figures)
    elif values := figures.get("values"):
        yield from _values(values)


def _own_settings(*jobs: FinishedJob) -> Iterator[str]:
    """What tells a job from another, apart from what its name says."""
    ours, theirs = ({"dtype": job.manifest.dtype, **job.manifest.task_settings} for job in jobs)
    for name in ("model", "adapter"):
        key = "revision" if name == "model" else "adapter_revision"
        names, revisions = ([getattr(job.manifest, n) for job in jobs] for n in (name, key))
        if names[0] == names[1] and revisions[0] != revisions[1]:
            yield f"the {name}'s revision {revisions[0]!s:.19}"
    of_one_task = jobs[0].manifest.task == jobs[1].manifest.task
    for name in ours | theirs if of_one_task else (name for name in ours if name in theirs):
        if name != "head" and (ours.get(name) or None) != (theirs.get(name) or None):
            yield _setting(name, ours.get(name))


def _setting(name: str, value: Any) -> str:
    shown = f"the {name}" if name in ("candidates", "questions") else flag(name)
    if not value or value is True:
        return shown if value else f"without {shown}"
    text, half = json.dumps(value, ensure_ascii=False), _LONGEST_SETTING // 2
    return f"{shown} {text if len(text) <= 2 * half else f'{text[:half]} ... {text[-half:]}'}"


def _automation(figures: Figures) -> Section:
    chosen, curve = figures["automation"], figures["coverage"]
    target, needed = chosen["target_accuracy"], chosen["rows_needed"]
    lines = [("Target", f"{target * 100:.10g}% accuracy, shown with 95% confidence")]
    if chosen["threshold"] is not None:
        kept = f"{percent(chosen['coverage'])} of the picks ({chosen['judged']:,})"
        lines += [
            ("Threshold", f"a confidence of {chosen['threshold']:.15g} or more"),
            ("It keeps", f"{kept}, of which {percent(chosen['accuracy'])} are right here"),
        ]
    else:
        why = "no threshold is shown to reach the target"
        if needed is None:
            why = "no number of rows can show that a pick is never wrong"
        elif min(figures["rows"], figures["metrics"]["judged"]) < needed:
            why = f"it takes at least {needed:,} rows with gold to show that accuracy"
        lines.append(("Threshold", f"this job cannot be automated: {why}"))
    coverages = [point["coverage"] for point in curve]
    nearest = {bisect_left(coverages, share) for share in (0.1, 0.25, 0.5, 0.75, 1)}
    table = [
        {"confidence from": f"{point['threshold']:.15g}"}
        | {name: percent(point[name]) for name in ("coverage", "accuracy")}
        for point in (curve[n] for n in sorted(nearest))
    ]
    points = [(point["coverage"], point["accuracy"]) for point in curve]
    chart = Curve("coverage, most confident first", "accuracy", points, [(0, target), (1, target)])
    return Section("How much can be automated", lines, table, chart)


def _calibration(bins: list[Figures]) -> Section:
    table = [
        {
            "mean confidence": percent(own["confidence"]),
            "accuracy": percent(own["accuracy"]),
            "picks": f"{own['count']:,}",
        }
        for own in bins
    ]
    points = [(own["confidence"], own["accuracy"]) for own in bins]
    chart = Curve("confidence", "accuracy", points, [(0, 0), (1, 1)])
    return Section("Calibration", table=table, chart=chart)


def _labels(figures: Figures, shown: int) -> Iterator[Section]:
    note = _LABEL_NOTES.get(figures["labels_are"], "")
    if confusions := figures["confusions"]:
        table = table_of(confusions, "gold", "picked", "count")
        yield Section("Commonest confusions", table=table, note=note)
    yield _weakest("Weakest labels", figures["labels"][:shown], "" if confusions else note)


def _weakest(title: str, labels: list[Figures], note: str = "") -> Section:
    rows = [own | {"F1": f"{own['f1']:.3f}"} for own in labels]
    return Section(title, table=table_of(rows, "label", "F1", "gold", "picked"), note=note)


def _mistakes(figures: Figures) -> Iterator[Section]:
    if figures["mistakes"] and "coverage" in figures:
        note = "Check these first: their gold is often what is wrong."
        table = table_of_rows(figures["mistakes"], CONFIDENCE)
        yield Section("Most confident mistakes", table=table, note=note)
    elif figures["mistakes"]:
        note = "Under --top-k a pick has no probability, so confidence is left out."
        yield Section("First mistakes", table=table_of_rows(figures["mistakes"]), note=note)


def _values(values: Figures) -> Iterator[Section]:
    name, edges = values["name"], values["histogram"]["edges"]
    headings = {"0": "least", "0.5": "median", "1": "most"}
    quantiles = {
        headings.get(q, f"{float(q):.0%}"): number(v) for q, v in values["quantiles"].items()
    }
    chart = Bars(name, edges, values["histogram"]["counts"]) if edges[0] < edges[-1] else None
    table = [quantiles | {"mean": number(values["mean"])}]
    yield Section(f"Spread of {name}", table=table, chart=chart)
    heading = NDCG if name.startswith(NDCG) else name
    yield Section(f"Lowest {name}", table=table_of_rows(values["lowest"], heading))
    if name != CONFIDENCE:
        yield Section(f"Highest {name}", table=table_of_rows(values["highest"], heading))


def _groups(column: str, groups: Figures) -> Section:
    keys = dict.fromkeys(key for own in groups.values() for key in own["metrics"])
    table = []
    for name, own in groups.items():
        metrics = own["metrics"]
        row = {column: name, "rows ": f"{own['rows']:,}", "failed ": f"{own['failed']:,}"}
        for key in (key for key in keys if key not in _NOT_IN_GROUPS):
            text = number(metrics[key]) if key in metrics else ""
            if key == "accuracy" and text:
                text = "{} ({} to {})".format(*map(percent, span(metrics, key)))
            elif key == "majority_accuracy" and text:
                text = percent(metrics[key])
            elif (constant := metrics.get(f"majority_{key}")) is not None:
                text += f" (majority {number(constant)})"
            row[_HEADINGS.get(key, key.replace("_", " ")) + " "] = text
        table.append(row)
    chart = None
    if main := next(iter(keys), None):
        spans = [
            (n, *span(own["metrics"], main)) for n, own in groups.items() if main in own["metrics"]
        ]
        chart = Intervals(NDCG if main == "ndcg_at_10" else main, spans, main == "accuracy")
    return Section(f"By {column}", table=table, chart=chart)
