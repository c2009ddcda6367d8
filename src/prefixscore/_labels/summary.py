"""What a job's summary says of its picks, or why it cannot judge them."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from prefixscore._labels.gold import LABELS
from prefixscore._labels.gold_task import GoldTask, Verdict
from prefixscore._labels.majority import Majority, losses_of_shares, one_label_warning
from prefixscore._labels.metrics import accuracy_metrics, accuracy_text, calibration_error
from prefixscore._labels.tags import f1_metrics, losses_of_rates

FIGURES = {
    "micro_f1": "Micro-F1",
    "macro_f1": "Macro-F1",
    "log_loss": "Log loss",
    "brier_score": "Brier score",
    "calibration_error": "Calibration error",
}
"""The headings of the figures that follow the accuracy."""

_Lines = list[tuple[str, str]]


def pick_metrics(sums: Counter[str]) -> dict[str, float]:
    if not (judged := sums["judged"]):
        return {}
    majority = Majority.of(sums).right / judged
    return accuracy_metrics(sums["right"], judged) | {"majority_accuracy": majority}


def question_metrics(sums: Counter[str]) -> dict[str, float]:
    if not (judged := sums["judged"]):
        return {}
    log_loss, brier = map(sum, zip(losses_of_shares(sums), losses_of_rates(sums), strict=True))
    return {
        **pick_metrics(sums),
        **f1_metrics(sums),
        "log_loss": sums["log loss"] / judged,
        "majority_log_loss": log_loss / judged,
        "brier_score": sums["brier"] / judged,
        "majority_brier_score": max(brier, 0) / judged,
        "calibration_error": calibration_error(sums),
    }


def pick_lines(task: GoldTask[Any], totals: Counter[str]) -> _Lines:
    """For a task that makes one pick a row."""
    verdict, column = task.verdict(totals), repr(task.gold_column)
    lines = _doubt_lines(verdict)
    if verdict.judged:
        accuracy = accuracy_text(verdict.sums["right"], verdict.judged)
        lines = [("Accuracy", f"{accuracy}, reading {column} {verdict}"), _majority(verdict.sums)]
        lines += verdict.left_out_lines(f"where {column} names no candidate {verdict}")
    elif task.gold_column and not lines:
        asked = LABELS if task.gold_labels else task.gold_format
        how = "; --gold-labels gives each one's value" if asked == "auto" else f" as {asked}"
        lines = [("Accuracy", f"no row was judged, as {column} names no candidate{how}")]
    return lines + _one_label_lines(totals, verdict)


def question_lines(task: GoldTask[Any], totals: Counter[str]) -> _Lines:
    """For a task that gives a distribution for each question."""
    verdict = task.verdict(totals)
    if not (lines := _doubt_lines(verdict)):
        if verdict.judged:
            lines = [
                ("Judged", f"{verdict.judged:,} questions, reading their gold {verdict}"),
                ("Accuracy", accuracy_text(verdict.sums["right"], verdict.judged)),
                _majority(verdict.sums),
                *figure_lines(question_metrics(verdict.sums)),
            ]
        elif task.gold_column or verdict.left_out:
            lines = [("Accuracy", "no question was judged")]
        lines += verdict.left_out_lines("questions whose gold names no candidate")
    return lines + _one_label_lines(totals, verdict)


def figure_lines(metrics: Mapping[str, float]) -> _Lines:
    """Each figure, beside what can be had without reading the rows."""

    def text(key: str) -> str:
        if (constant := metrics.get(f"majority_{key}")) is None:
            return f"{metrics[key]:.3f}"
        whose = "the majority label has" if key.endswith("f1") else "the labels' shares alone have"
        return f"{metrics[key]:.3f} ({whose} {constant:.3f})"

    return [(heading, text(key)) for key, heading in FIGURES.items() if key in metrics]


def _majority(sums: Counter[str]) -> tuple[str, str]:
    majority = Majority.of(sums)
    text = f"{majority.right / sums['judged']:.1%}, by always picking {majority}"
    return "Majority label", text + "; the model does no better" * (sums["right"] <= majority.right)


def _one_label_lines(totals: Counter[str], verdict: Verdict) -> _Lines:
    return [("Warning", text)] if (text := one_label_warning(totals, verdict.sums)) else []


def _doubt_lines(verdict: Verdict) -> _Lines:
    return [("Accuracy", f"not known: {text}") for text in verdict.doubt_texts()]
