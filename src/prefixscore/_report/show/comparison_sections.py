"""The sections of a report on several jobs."""

from collections.abc import Iterator

from prefixscore._batch.store.summary import Line
from prefixscore._labels.summary import FIGURES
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

_VERDICTS = {"second": "better", "first": "worse", None: "not told apart"}


def side_by_side(jobs: list[Figures], compared: list[Figures]) -> Iterator[Section]:
    """One line for each job that has an accuracy, and one for the majority label."""
    judged = [job for job in jobs if "accuracy" in job["metrics"]]
    if len(judged) < 2:
        return
    keys = [key for key in FIGURES if any(key in job["metrics"] for job in judged)]

    def line(name: str, metrics: Figures, against: Figures) -> dict[str, str]:
        accuracy = "{} ({} to {})" if "accuracy_low" in metrics else "{}"
        is_paired = against.get("measure") == "accuracy" and against["rows"]
        return {
            "job": name,
            "accuracy": accuracy.format(*map(percent, span(metrics, "accuracy"))),
            **{FIGURES[key]: f"{metrics[key]:.3f}" if key in metrics else "" for key in keys},
            "against the first": _VERDICTS[against["higher"]] if is_paired else "",
        }

    table = [
        line(job["output"], job["metrics"], against)
        for job, against in zip(jobs, [{}, *compared], strict=True)
        if job in judged
    ]
    majority = {
        key.removeprefix("majority_"): value
        for job in reversed(judged)
        for key, value in job["metrics"].items()
        if key.startswith("majority_")
    }
    table += [line("the majority label", majority, {})] if majority else []
    spans = [(job["output"], *span(job["metrics"], "accuracy")) for job in judged]
    chart = Intervals("accuracy", spans, True, mark=majority.get("accuracy"))
    note = "Each verdict has its own 5% risk, so among many jobs one may differ by chance."
    yield Section("Side by side", table=table, chart=chart, note=note * (len(jobs) > 2))


def comparison_sections(
    figures: Figures, first: str, second: str, *, is_alone: bool
) -> Iterator[Section]:
    which = "" if is_alone else f": {first} and {second}"
    measure = (figures["measure"] or "").replace("_", " ")
    is_share = measure == "accuracy"
    groups = {name: own for name, own in figures.get("groups", {}).items() if own["rows"]}
    lines = [("First", first), ("Second", second)]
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
    note *= figures["measure"] == TOTAL_LOSS
    yield Section(f"Compared{which}", lines, chart=chart, note=note)
    if groups:
        text = percent if is_share else number
        table = [
            {figures["by"]: name, "rows ": f"{own['rows']:,}"}
            | {f"{side} ": text(own[side]) for side in ("first", "second")}
            | {"difference ": _difference(own, is_share)}
            for name, own in groups.items()
        ]
        yield Section(f"By {figures['by']}{which}", table=table)
    if figures["examples"]:
        table = table_of_rows(figures["examples"])
        yield Section(f"Rows on which they disagree{which}", table=table)


def _conflict_text(row: Figures) -> str:
    asked = f" ({question_name(row)})" if "question" in row else ""
    return (
        f"left out, since the gold of {row['row_name']}{asked} is {row['first']!r} in the first "
        f"and {row['second']!r} in the second. To judge all by one job's gold, give "
        "--gold-from first, or --gold-from with that job's OUTPUT"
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
