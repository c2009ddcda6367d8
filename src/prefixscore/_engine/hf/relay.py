"""What one pass hands to the next, which may be only a layer behind it."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from itertools import count
from typing import Generic, TypeVar

_Layer = TypeVar("_Layer")


class Relay(Generic[_Layer]):
    def __init__(self) -> None:
        self.layers: list[_Layer] = []
        self._closed = False
        self._changed = threading.Condition()

    def add(self, layer: _Layer) -> None:
        with self._changed:
            if self._closed:
                raise CancelledError
            self.layers.append(layer)
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def __iter__(self) -> Iterator[_Layer]:
        return map(self._wait_for, count())

    def _wait_for(self, index: int) -> _Layer:
        with self._changed:
            self._changed.wait_for(lambda: index < len(self.layers) or self._closed)
        if index >= len(self.layers):
            raise CancelledError
        return self.layers[index]
