"""The two ways in which a table's batches are tokenised and run side by side."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait

import pyarrow as pa

_CALLS_AT_ONCE, _CALLS_AHEAD = 2, 3

Calls = Iterator[Callable[[], pa.Table]]
"""Each step tokenises a batch, and gives the function that runs it."""
Schedule = Callable[[Calls], list[pa.Table]]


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
