"""Running a task over a table, so that a bad row touches no other."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._table.rows import READ_ERROR, readable_rows
from prefixscore._table.task import Task

_TOKENS_PER_CALL = 1 << 19
_CALLS_AT_ONCE, _CALLS_AHEAD = 2, 3

Calls = Iterator[Callable[[], pa.Table]]
"""Each step tokenises a batch, and gives the function that runs it."""


def in_turn(calls: Calls) -> list[pa.Table]:
    """For a CPU. The model runs in this thread, where Ctrl-C can stop it."""
    results = []
    with ThreadPoolExecutor(1) as pool:
        call = next(calls, None)
        while call:
            upcoming = pool.submit(lambda: next(calls, None))
            results.append(call())
            call = upcoming.result()
    return results


class Overlapped:
    """For a GPU. While it computes one batch, the next is planned and a third is tokenised.

    Tables take turns to hand in their batches, so that they finish one after another: the device
    works on the next while one is stored.
    """

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_CALLS_AT_ONCE, "prefixscore-batch")
        self._handing_in = threading.Lock()

    def __call__(self, calls: Calls) -> list[pa.Table]:
        started: list[Future[pa.Table]] = []
        try:
            with self._handing_in:
                for call in calls:
                    started.append(self._pool.submit(call))
                    if len(started) > _CALLS_AHEAD:
                        started[-1 - _CALLS_AHEAD].result()
            return [future.result() for future in started]
        finally:
            wait([future for future in started if not future.cancel()])


def run_table(
    task: Task[Any],
    model: Model,
    table: pa.Table,
    schedule: Callable[[Calls], list[pa.Table]] = in_turn,
) -> pa.Table:
    task._check_columns(table.column_names, "the table")
    failures: dict[int, RowError] = {}
    results = schedule(_calls(task, model, table, failures))
    added = pa.concat_tables([*results, task._tabulate(failures.values())])
    if failures:
        good = np.delete(np.arange(len(table)), list(failures))
        added = added.take(np.argsort([*good, *failures]))
    if READ_ERROR in table.column_names:
        table = table.drop_columns(READ_ERROR)
    for field, column in zip(task._added_schema(), added.columns, strict=True):
        table = table.append_column(field, column)
    return table


def _calls(task: Task[Any], model: Model, table: pa.Table, failures: dict[int, RowError]) -> Calls:
    batch, size = [], 0
    for index, row in enumerate(task._prepare(model, readable_rows(table, task._columns()))):
        if isinstance(row, RowError):
            failures[index] = row
            continue
        batch.append(row)
        size += row.size
        if size >= _TOKENS_PER_CALL:
            yield partial(task._run, model, batch)
            batch, size = [], 0
    if batch:
        yield partial(task._run, model, batch)
