"""Work that needs every byte of an input, which a job hands to its cluster."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


class Spread(Protocol):
    def __call__(
        self, work: Callable[[Item], Result], items: Sequence[Item], size: int, /
    ) -> list[Result]:
        """Each item's result, in order. Together they read about `size` bytes."""


def in_threads(work: Callable[[Item], Result], items: Sequence[Item], _: int = 0) -> list[Result]:
    if len(items) == 1:  # in this thread, where Ctrl-C can stop it
        return [work(items[0])]
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(work, items))
