"""What a job's summary says of its picks, or why it cannot judge them."""

from collections import Counter
from dataclasses import asdict
from typing import Any

from prefixscore._labels.gold import LABELS
from prefixscore._labels.gold_task import GoldTask, Verdict
from prefixscore._labels.metrics import Quality, accuracy_metrics, accuracy_text


def pick_lines(task: GoldTask[Any], totals: Counter[str]) -> list[tuple[str, str]]:
    """For a task that makes one pick a row."""
    verdict, column = task.verdict(totals), repr(task.gold_column)
    if verdict.doubts:
        return _doubt_lines(verdict)
    if not verdict.judged:
        asked = LABELS if task.gold_labels else task.gold_format
        how = "; --gold-labels gives each one's value" if asked == "auto" else f" as {asked}"
        return [("Accuracy", f"no row was judged, as {column} names no candidate{how}")]
    accuracy = accuracy_text(verdict.sums["right"], verdict.judged)
    lines = [("Accuracy", f"{accuracy}, reading {column} {verdict}")]
    return lines + verdict.left_out_lines(f"where {column} names no candidate {verdict}")


def question_lines(task: GoldTask[Any], totals: Counter[str]) -> list[tuple[str, str]]:
    """For a task that gives a distribution for each question."""
    verdict, lines = task.verdict(totals), []
    if verdict.doubts:
        return _doubt_lines(verdict)
    if verdict.judged:
        lines.append(("Judged", f"{verdict.judged:,} questions, reading their gold {verdict}"))
        lines += Quality.of(verdict.sums).lines()
    elif task.gold_column or verdict.left_out:
        lines.append(("Accuracy", "no question was judged"))
    return lines + verdict.left_out_lines("questions whose gold names no candidate")


def question_metrics(verdict: Verdict) -> dict[str, float]:
    if not verdict.judged:
        return {}
    figures = asdict(Quality.of(verdict.sums))
    return accuracy_metrics(verdict.sums["right"], figures.pop("questions")) | figures


def _doubt_lines(verdict: Verdict) -> list[tuple[str, str]]:
    return [("Accuracy", f"not known: {text}") for text in verdict.doubt_texts()]
