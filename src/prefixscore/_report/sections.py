"""Figures arranged for reading. The terminal and the page show the same sections."""

import posixpath
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from prefixscore._batch.summary import Line
from prefixscore._report.charts import Bars, Chart, Curve, Intervals
from prefixscore._report.figures import Figures
from prefixscore._table.gold import accuracy_text

_HEADINGS = {"ndcg_at_10": "nDCG@10", "mrr": "MRR", "macro_f1": "macro-F1"}


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[Line] = field(default_factory=list)
    table: list[dict[str, str]] = field(default_factory=list)
    """Rows by heading. Ours end in a space where a user's column might have the same name."""
    chart: Chart | None = None
    note: str = ""


def job_sections(figures: Figures, lines: list[Line], shown: int) -> Iterator[Section]:
    yield overview(figures, lines)
    if "coverage" in figures:
        yield _automation(figures)
        yield _calibration(figures["calibration"])
    if "groups" in figures:
        yield _groups(figures["by"], figures["groups"])
    if "labels" in figures:
        yield from _labels(figures, shown)
    elif values := figures.get("values"):
        yield from _values(values)


def overview(figures: Figures, lines: list[Line]) -> Section:
    metrics, labels = figures["metrics"], dict(lines)
    more = [
        (label, f"{metrics[key]:.3f}")
        for key, label in (("macro_f1", "Macro-F1"), ("calibration_error", "Calibration error"))
        if key in metrics and label not in labels
    ]
    if figures["task"] == "score" and not figures["gold_column"]:
        more.append(("Accuracy", "not known; --gold-column names the right answers"))
    return Section(
        figures["output"], [("Job", f"{figures['task']} with {figures['model']}"), *lines, *more]
    )


def comparison_sections(figures: Figures) -> Iterator[Section]:
    measure = figures["measure"].replace("_", " ")
    number = _percent if measure == "accuracy" else _number

    def difference(own: Figures) -> str:
        unit, scale, form = (" points", 100, "+.1f") if measure == "accuracy" else ("", 1, "+.4g")
        text = f"{own['difference'] * scale:{form}}{unit}"
        if own["difference_low"] is None:
            return text
        low, high = (own[f"difference_{end}"] * scale for end in ("low", "high"))
        return f"{text} (95% interval {low:{form}} to {high:{form}})"

    lines = [("Paired rows", f"{figures['rows']:,} have a result in both")]
    groups = {name: own for name, own in figures.get("groups", {}).items() if own["rows"]}
    chart = None
    if figures["rows"]:
        means = (
            f"{number(figures['first'])} for the first, {number(figures['second'])} for the second"
        )
        lines += [("Accuracy" if measure == "accuracy" else f"Mean {measure}", means)]
        lines += [("Difference", difference(figures))]
        if figures["difference_low"] is not None:
            is_clear = figures["difference_low"] > 0 or figures["difference_high"] < 0
            higher = "second" if figures["difference"] > 0 else "first"
            lines += [
                (
                    "Verdict",
                    f"the {higher} is higher" if is_clear else "these rows cannot tell them apart",
                )
            ]
        spans = [
            (name, *_span(own, "difference"))
            for name, own in [("all rows", figures), *groups.items()]
        ]
        chart = Intervals(
            f"{measure}, second less first", spans, is_share=measure == "accuracy", mark=0
        )
    disagree = f"on {figures['disagreements']:,} rows"
    if "only_first_right" in figures:
        alone = figures["only_first_right"], figures["only_second_right"]
        disagree += "; the first does better on {:,} and the second on {:,}".format(*alone)
    note = "A loss is per token, so this holds only for models with the same tokenizer."
    lines.append(("They disagree", disagree))
    yield Section("Compared", lines, chart=chart, note=note * (measure == "loss"))
    if groups:
        table = [
            {figures["by"]: name, "rows ": f"{own['rows']:,}"}
            | {f"{side} ": number(own[side]) for side in ("first", "second")}
            | {"difference ": difference(own)}
            for name, own in groups.items()
        ]
        yield Section(f"By {figures['by']}", table=table)
    if figures["examples"]:
        yield Section("Rows on which they disagree", table=_rows(figures["examples"], ""))


def _automation(figures: Figures) -> Section:
    chosen, curve = figures["automation"], figures["coverage"]
    lines = [("Target", f"{chosen['target_accuracy']:.1%} accuracy")]
    if chosen["threshold"] is None:
        lines.append(("Threshold", "none reaches it, on the half of the rows that chooses one"))
    else:
        lines.append(
            ("Threshold", f"a confidence of {chosen['threshold']:.15g}, chosen on half of the rows")
        )
        kept = f"it covers {chosen['coverage']:.1%}"
        if judged := chosen.get("judged"):
            kept += (
                f", with an accuracy of {accuracy_text(round(chosen['accuracy'] * judged), judged)}"
            )
        lines.append(("On the other half", kept))
    coverages = [point["coverage"] for point in curve]
    nearest = {bisect_left(coverages, share) for share in (0.1, 0.25, 0.5, 0.75, 1)}
    table = [
        {"confidence from": f"{point['threshold']:.15g}"}
        | {name: _percent(point[name]) for name in ("coverage", "accuracy")}
        for point in (curve[n] for n in sorted(nearest))
    ]
    points = [(point["coverage"], point["accuracy"]) for point in curve]
    level = chosen["target_accuracy"]
    chart = Curve("coverage, most confident first", "accuracy", points, [(0, level), (1, level)])
    return Section("How much can be automated", lines, table, chart)


def _calibration(bins: list[Figures]) -> Section:
    table = [
        {
            "mean confidence": _percent(own["confidence"]),
            "accuracy": _percent(own["accuracy"]),
            "picks": f"{own['count']:,}",
        }
        for own in bins
    ]
    points = [(own["confidence"], own["accuracy"]) for own in bins]
    chart = Curve("confidence", "accuracy", points, [(0, 0), (1, 1)])
    return Section("Calibration", table=table, chart=chart)


def _labels(figures: Figures, shown: int) -> Iterator[Section]:
    if confusions := figures["confusions"]:
        note = "The candidates differ from row to row, so a label is a position."
        table = [{key: str(value) for key, value in own.items()} for own in confusions]
        yield Section(
            "Commonest confusions", table=table, note=note * (figures["labels_are"] == "positions")
        )
    weakest = [
        {
            "label": own["label"],
            "F1": f"{own['f1']:.3f}",
            "gold": f"{own['gold']:,}",
            "picked": f"{own['picked']:,}",
        }
        for own in figures["labels"][:shown]
    ]
    yield Section("Weakest labels", table=weakest)
    if figures["mistakes"] and "coverage" in figures:
        note = "Check these first: their gold is often what is wrong."
        yield Section(
            "Most confident mistakes", table=_rows(figures["mistakes"], "confidence"), note=note
        )
    elif figures["mistakes"]:
        note = "Under --top-k 1 every pick has a probability of 1, so confidence is left out."
        yield Section("First mistakes", table=_rows(figures["mistakes"], ""), note=note)


def _values(values: Figures) -> Iterator[Section]:
    name = values["name"]
    headings = {"0": "least", "0.5": "median", "1": "most"}
    quantiles = {
        headings.get(q, f"{float(q):.0%}"): _number(v) for q, v in values["quantiles"].items()
    }
    chart = Bars(name, values["histogram"]["edges"], values["histogram"]["counts"])
    yield Section(
        f"Spread of {name}", table=[quantiles | {"mean": _number(values["mean"])}], chart=chart
    )
    yield Section(f"Lowest {name}", table=_rows(values["lowest"], name))
    if name != "confidence":
        yield Section(f"Highest {name}", table=_rows(values["highest"], name))


def _groups(column: str, groups: Figures) -> Section:
    keys = dict.fromkeys(key for own in groups.values() for key in own["metrics"])
    table = []
    for name, own in groups.items():
        metrics = own["metrics"]
        row = {column: name, "rows ": f"{own['rows']:,}", "failed ": f"{own['failed']:,}"}
        for key in (key for key in keys if key not in ("accuracy_low", "accuracy_high", "judged")):
            text = _number(metrics[key]) if key in metrics else ""
            if key == "accuracy" and text:
                text = "{} ({} to {})".format(*map(_percent, _span(metrics, key)))
            row[_HEADINGS.get(key, key.replace("_", " ")) + " "] = text
        table.append(row)
    chart = None
    if main := next(iter(keys), None):
        spans = [
            (n, *_span(own["metrics"], main)) for n, own in groups.items() if main in own["metrics"]
        ]
        chart = Intervals(_HEADINGS.get(main, main), spans, is_share=main == "accuracy")
    return Section(f"By {column}", table=table, chart=chart)


def _span(figures: Figures, key: str) -> tuple[float, float, float]:
    low, high = (figures.get(f"{key}_{end}") for end in ("low", "high"))
    return (
        figures[key],
        figures[key] if low is None else low,
        figures[key] if high is None else high,
    )


def _rows(rows: list[Figures], value_name: str) -> list[dict[str, str]]:
    keys = [
        key
        for key in ("question", "gold", "picked", "first", "second")
        if any(key in row for row in rows)
    ]
    return [
        {"row": f"{posixpath.basename(row['source_file'])}:{row['source_row']}"}
        | ({value_name: _number(row["value"])} if value_name else {})
        | {key: _number(row.get(key, "")) for key in keys}
        | {"text": row["text"]}
        for row in rows
    ]


def _percent(share: float) -> str:
    return f"{share:.1%}"


def _number(value: Any) -> str:
    return value if isinstance(value, str) else f"{value:.4g}"
