"""What the user sees of a batch job: progress on stderr, then a summary on stdout."""

import re
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from prefixscore._batch.summary import Summary
from prefixscore._engine.paths import Method
from prefixscore._table.task import Task

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    """A bar on a terminal; plain lines in a log."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Starting", total=None)
        self._last_line = -float("inf")
        self.rate: float | None = None
        """Rows a second in this run, from when the model was ready."""

    def __call__(self, summary: Summary, total: int) -> None:
        text = f"{summary.rows:,} of {total:,} rows"
        if done := summary.rows - summary.resumed_rows:
            self.rate = done / max(time.time() - summary.started, 1e-3)
            left = timedelta(seconds=round((total - summary.rows) / self.rate))
            text += f", {_per_second(self.rate)}, {left} left"
        else:
            text += ", loading the model"
        self._bar.update(self._task, description=text, completed=summary.rows, total=total)
        due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and (due or summary.rows == total):
            print(text, file=sys.stderr, flush=True)
            self._last_line = time.monotonic()


@contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    console = Console(stderr=True)
    columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    if bar.disable:
        yield ProgressDisplay(bar)
        return
    with bar:
        yield ProgressDisplay(bar)


def print_summary(
    summary: Summary, task: Task[Any], output: str, rate: float | None, seconds: float
) -> None:
    failed = summary.failures.total()
    rows = f"{summary.rows - failed:,} done, {failed:,} failed"
    if summary.resumed_rows:
        rows += f" ({summary.resumed_rows:,} of these in an earlier run)"
    lines = [("Rows", rows)]
    for cause, count in summary.failures.most_common():
        lines.append(("Failed", f"{count:,} {cause}, such as {summary.examples[cause]}"))
    lines += [("Warning", f"{count:,} {cause}") for cause, count in summary.warnings.most_common()]
    lines += task.report(summary.tally)
    lines += method_lines(summary.method)
    if summary.method.mode and (computed := summary.tokens["computed_tokens"]):
        paths, cached = summary.tokens["path_tokens"], summary.tokens["cached_tokens"]
        saved = f"{computed:,} computed ({paths / computed:.1f} times fewer)"
        lines.append(("Tokens", f"{paths:,} in paths, {saved}, {cached:,} from the cache"))
    if rate:
        lines.append(("Speed", f"{_per_second(rate)}; {seconds:,.0f} s in all, with start-up"))
    print_lines([*lines, ("Output", re.sub(r"(?<=://)[^/]*@", "", output))])  # no credentials


def method_lines(method: Method) -> list[tuple[str, str]]:
    texts = {
        "Mode": method.mode and f"{method.mode}: {method.reason}",
        "Kernel": method.kernel,
        "Warning": method.fallback,
    }
    return [(label, text) for label, text in texts.items() if text]


def _per_second(rows: float) -> str:
    return f"{rows:,.1f} rows/s" if rows >= 1 else f"{rows:.3f} rows/s"


def print_lines(lines: Iterable[tuple[str, str]]) -> None:
    """Labelled lines, with their texts aligned."""
    lines = list(lines)
    width = max(len(label) for label, _ in lines)
    for label, text in lines:
        print(f"{label:<{width}}  {text}")
