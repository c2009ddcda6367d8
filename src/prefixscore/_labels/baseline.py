"""The candidates' totals after a baseline prompt, which is often the same for every row."""

import threading
from collections.abc import Sequence

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._model import Model

_MOST_BYTES = 16 << 20


def baseline_totals(model: Model, fans: Sequence[Fan | None]) -> list[np.ndarray | None]:
    """For each row that has a baseline. The model keeps them, so each is computed once."""
    given = [fan for fan in fans if fan]
    found = iter(model.memo(_Known, _Known).totals(model, given) if given else [])
    return [next(found) if fan else None for fan in fans]


class _Known:
    def __init__(self) -> None:
        self._totals: dict[tuple[bytes, ...], np.ndarray] = {}
        self._lock = threading.Lock()

    def totals(self, model: Model, fans: Sequence[Fan]) -> list[np.ndarray]:
        keys = [
            (fan.stem.tobytes(), fan.branches.values.tobytes(), fan.branches.lengths.tobytes())
            for fan in fans
        ]
        with self._lock:
            if sum(len(part) for key in self._totals for part in key) > _MOST_BYTES:
                self._totals.clear()
            new = {key: fan for key, fan in zip(keys, fans, strict=True) if key not in self._totals}
            self._totals.update(zip(new, model.totals(list(new.values())), strict=True))
            return [self._totals[key] for key in keys]
