"""A job's progress, on stderr or in a notebook's cell."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from prefixscore._batch.store.totals import Totals

_SECONDS_BETWEEN_LINES = 10


class ProgressDisplay:
    """A bar on a terminal. In a log or a notebook, plain lines, which need no widgets."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Starting", total=None)
        self._last_line = -float("inf")
        self.rate: float | None = None
        """Rows a second in this run, from when the model was ready."""

    def __call__(self, totals: Totals, total: int) -> None:
        text = f"{totals.rows:,} of {total:,} rows"
        if done := totals.rows - totals.resumed_rows:
            self.rate = done / max(time.time() - totals.started, 1e-3)
            left = timedelta(seconds=round((total - totals.rows) / self.rate))
            text += f", {per_second(self.rate)}, {left} left"
        else:
            text += ", loading the model"
        self._bar.update(self._task, description=text, completed=totals.rows, total=total)
        due = time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES
        if self._bar.disable and (due or totals.rows == total):
            print(text, file=sys.stderr, flush=True)
            self._last_line = time.monotonic()


@contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    console = Console(stderr=True)
    is_live = console.is_terminal and not console.is_jupyter
    columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}")
    bar = Progress(*columns, console=console, transient=True, disable=not is_live)
    with bar if is_live else nullcontext():
        yield ProgressDisplay(bar)


def per_second(rows: float) -> str:
    return f"{rows:,.1f} rows/s" if rows >= 1 else f"{rows:.3f} rows/s"
