"""The sections of a report on two jobs."""

from collections.abc import Iterator

from prefixscore._batch.store.summary import Line
from prefixscore._report.figures import Figures
from prefixscore._report.observations import TOTAL_LOSS
from prefixscore._report.show.charts import Intervals
from prefixscore._report.show.sections import (
    Section,
    number,
    percent,
    question_name,
    span,
    table_of_rows,
)


def comparison_sections(figures: Figures, names: list[str]) -> Iterator[Section]:
    measure = (figures["measure"] or "").replace("_", " ")
    is_share = measure == "accuracy"
    groups = {name: own for name, own in figures.get("groups", {}).items() if own["rows"]}
    lines = [("First", names[0]), ("Second", names[1])]
    if conflict := figures.get("gold_conflict"):
        lines.append(("Accuracy", _conflict_text(conflict)))
    if measure:
        lines.append(("Paired rows", f"{figures['rows']:,} have a result in both"))
    chart = None
    if figures["rows"]:
        lines += _difference_lines(figures, measure)
        spans = [
            (name, *span(own, "difference", scale=100 if is_share else 1))
            for name, own in [("all rows", figures), *groups.items()]
        ]
        unit = "points of accuracy" if is_share else measure
        chart = Intervals(f"{unit}, second less first", spans, mark=0)
    disagree = f"on {figures['disagreements']:,} rows"
    if is_share:
        alone = figures["only_first_right"], figures["only_second_right"]
        disagree += "; the first does better on {:,} and the second on {:,}".format(*alone)
    note = "The models count different tokens, so each row's loss is summed over its response."
    lines.append(("They disagree", disagree))
    yield Section("Compared", lines, chart=chart, note=note * (figures["measure"] == TOTAL_LOSS))
    if groups:
        text = percent if is_share else number
        table = [
            {figures["by"]: name, "rows ": f"{own['rows']:,}"}
            | {f"{side} ": text(own[side]) for side in ("first", "second")}
            | {"difference ": _difference(own, is_share)}
            for name, own in groups.items()
        ]
        yield Section(f"By {figures['by']}", table=table)
    if figures["examples"]:
        yield Section("Rows on which they disagree", table=table_of_rows(figures["examples"]))


def _conflict_text(row: Figures) -> str:
    asked = f" ({question_name(row)})" if "question" in row else ""
    return (
        f"left out, since the gold of {row['row_name']}{asked} is {row['first']!r} in the first "
        f"and {row['second']!r} in the second. To judge both by one job's gold, give "
        "--gold-from first or --gold-from second"
    )


def _difference_lines(figures: Figures, measure: str) -> list[Line]:
    is_share, higher = measure == "accuracy", figures["higher"]
    first, second = ((percent if is_share else number)(figures[n]) for n in ("first", "second"))
    means = f"{first} for the first, {second} for the second"
    return [
        ("Accuracy", means) if is_share else ("Mean", f"{measure} of {means}"),
        ("Difference", _difference(figures, is_share)),
        ("Verdict", f"the {higher} is higher" if higher else "these rows cannot tell them apart"),
    ]


def _difference(figures: Figures, is_share: bool) -> str:
    unit, scale, form = (" points", 100, "+.1f") if is_share else ("", 1, "+.4g")
    value, low, high = (f"{end:{form}}" for end in span(figures, "difference", scale))
    has_interval = figures["difference_low"] is not None
    return value + unit + f" (95% interval {low} to {high})" * has_interval
