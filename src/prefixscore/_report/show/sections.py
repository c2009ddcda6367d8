"""Figures arranged for reading. The terminal and the page show the same sections."""

from dataclasses import dataclass, field
from typing import Any

from prefixscore._batch.store.summary import Line
from prefixscore._report.figures import Figures
from prefixscore._report.show.charts import Chart


@dataclass(frozen=True)
class Section:
    title: str
    lines: list[Line] = field(default_factory=list)
    table: list[dict[str, str]] = field(default_factory=list)
    """Rows by heading. Ours end in a space where a user's column might have the same name."""
    chart: Chart | None = None
    note: str = ""


def table_of(rows: list[Figures], *keys: str) -> list[dict[str, str]]:
    """With the question first, and without a column that no row has."""
    rows = [r | {"question": question_name(r)} if "question_text" in r else r for r in rows]
    used = [key for key in ("question", *keys) if any(key in row for row in rows)]
    return [{key: number(row.get(key, "")) for key in used} for row in rows]


def table_of_rows(rows: list[Figures], value_name: str = "") -> list[dict[str, str]]:
    labels = table_of(rows, "gold", "picked", "first", "second")
    return [
        {"input": row["row_name"]}
        | ({value_name: number(row["value"])} if value_name else {})
        | own
        | {"text": row["text"]}
        for row, own in zip(rows, labels, strict=True)
    ]


def question_name(row: Figures) -> str:
    return row["question_text"] or f"question {row['question']}"


def span(figures: Figures, key: str, scale: float = 1) -> tuple[float, float, float]:
    """A figure, and the ends of its interval if it has one."""
    has_interval = figures.get(f"{key}_low") is not None
    low, high = (figures[key + end * has_interval] for end in ("_low", "_high"))
    return figures[key] * scale, low * scale, high * scale


def percent(share: float) -> str:
    return f"{share:.1%}"


def number(value: Any) -> str:
    if isinstance(value, str):
        return value
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
