"""A job's progress, on stderr or in a notebook's cell."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from prefixscore._batch.store.totals import Totals

_SECONDS_BETWEEN_LINES = 10
_SECONDS_OF_SILENCE, _SECONDS_BEFORE_A_REPEAT = 10, 60


class ProgressDisplay:
    """A bar on a terminal. In a log or a notebook, plain lines, which need no widgets."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("Starting", total=None)
        self._last_line = -float("inf")
        self._state = "Starting", "", time.monotonic()
        """Where the job is, what it is presumed to be doing, and since when."""
        self.rate: float | None = None
        """Rows a second in this run, from when the model was ready."""
        self._reason: Callable[[], str | None] | None = None
        self._being_asked = threading.Lock()

    def __call__(self, totals: Totals, total: int) -> None:
        text = f"{totals.rows:,} of {total:,} rows"
        if done := totals.rows - totals.resumed_rows:
            self._state = text, "reading, scoring or storing the next part", time.monotonic()
            self.rate = done / max(time.time() - totals.started, 1e-3)
            left = timedelta(seconds=round((total - totals.rows) / self.rate))
            text += f", {per_second(self.rate)}, {left} left"
        else:
            self._state = text, "loading the model, or scoring the first part", time.monotonic()
            text += ", loading the model"
        self._bar.update(self._task, description=text, completed=totals.rows, total=total)
        if time.monotonic() - self._last_line >= _SECONDS_BETWEEN_LINES or totals.rows == total:
            self._print(text)

    def step(self, text: str) -> None:
        """What the job does now. A log gets it only if it lasts."""
        self._state = text, "", time.monotonic()
        self._bar.update(self._task, description=escape(text))

    @contextmanager
    def asking(self, reason: Callable[[], str | None]) -> Iterator[None]:
        """During the block, `reason` may know better what the job is waiting for."""
        self._reason = reason
        try:
            yield
        finally:
            with self._being_asked:
                self._reason = None

    def break_silences(self, ended: threading.Event) -> None:
        """Until the job has ended, say what it is waiting for whenever nothing has moved."""
        last, said_at = "", 0.0
        while not ended.wait(_SECONDS_OF_SILENCE / 2):
            where, doing, since = state = self._state
            if time.monotonic() - max(since, self._last_line) < _SECONDS_OF_SILENCE:
                continue
            with self._being_asked:
                why = (self._reason and self._reason()) or doing
            if state is not self._state or ended.is_set():
                continue
            text = f"{where} (for {time.monotonic() - since:,.0f} s){', ' * bool(why)}{why}"
            self._bar.update(self._task, description=escape(text))
            if where + why != last or time.monotonic() - said_at >= _SECONDS_BEFORE_A_REPEAT:
                self._print(text)
                last, said_at = where + why, time.monotonic()

    def _print(self, text: str) -> None:
        if self._bar.disable:
            print(text, file=sys.stderr, flush=True)
            self._last_line = time.monotonic()


@contextmanager
def progress_display() -> Iterator[ProgressDisplay]:
    console = Console(stderr=True)
    is_live = console.is_terminal and not console.is_jupyter
    text = TextColumn("{task.description}", table_column=Column(no_wrap=False))
    columns = SpinnerColumn(), BarColumn(), text
    bar = Progress(*columns, console=console, transient=True, disable=not is_live)
    display, ended = ProgressDisplay(bar), threading.Event()
    threading.Thread(target=display.break_silences, args=(ended,), daemon=True).start()
    try:
        with bar if is_live else nullcontext():
            yield display
    finally:
        ended.set()


def per_second(rows: float) -> str:
    return f"{rows:,.1f} rows/s" if rows >= 1 else f"{rows:.3f} rows/s"
