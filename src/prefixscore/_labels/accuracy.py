"""Judging a row's pick, and the summary's lines on accuracy."""

from collections import Counter
from typing import Any

from prefixscore._labels.gold import LABELS, accuracy_text
from prefixscore._labels.gold_task import GoldTask


def judge(best: int, right: list[int]) -> dict[str, int]:
    return {"right": int(best in right)}


def accuracy_lines(task: GoldTask[Any], totals: Counter[str]) -> list[tuple[str, str]]:
    verdict, column = task.verdict(totals), task.gold_column
    if verdict.doubts:
        return [("Accuracy", f"not known: {text}") for text in verdict.doubt_texts()]
    if not (judged := verdict.sums["judged"]):
        asked = LABELS if task.gold_labels else task.gold_format
        how = "; --gold-labels gives each one's value" if asked == "auto" else f" as {asked}"
        return [("Accuracy", f"no row was judged, as {column!r} names no candidate{how}")]
    accuracy = accuracy_text(verdict.sums["right"], judged)
    lines = [("Accuracy", f"{accuracy}, reading {column!r} {verdict}")]
    if unusable := totals["with gold"] - judged:
        lines.append(("Not judged", f"{unusable:,} where {column!r} names no candidate {verdict}"))
    return lines
