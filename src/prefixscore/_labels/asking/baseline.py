"""What is subtracted from each candidate's total, for the model's liking of the label itself."""

import threading
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Ragged
from prefixscore._labels.asking.orders import Asked
from prefixscore._model import Model

BLANK, SAMPLE, NONE = KINDS = "blank", "sample", "none"
NO_CONTENT = "N/A"
_MOST_BYTES, _BYTES_AN_ENTRY = 16 << 20, 128


def baseline_totals(model: Model, asked: Sequence[Asked]) -> list[np.ndarray | None]:
    """For each question that has a baseline, [orders, branches], or one row for all its orders."""
    fans = [fan for one in asked for fan in one.baselines]
    found = iter(model.memo(_Known, _Known).totals(model, fans) if fans else [])
    return [
        np.array([one.means] if one.means else list(islice(found, len(one.baselines))))
        if one.has_baseline
        else None
        for one in asked
    ]


class _Known:
    """Totals by path, so that rows which offer different sets of the same labels share them."""

    def __init__(self) -> None:
        self._by_stem: dict[bytes, dict[bytes, float]] = {}
        self._bytes = 0
        self._lock = threading.Lock()

    def totals(self, model: Model, fans: Sequence[Fan]) -> list[np.ndarray]:
        keys = [(fan.stem.tobytes(), fan.branches) for fan in fans]
        paths = {key: [branch.tobytes() for branch in key[1]] for key in dict.fromkeys(keys)}
        with self._lock:
            if self._bytes > _MOST_BYTES:
                self._by_stem, self._bytes = {}, 0
            new: dict[bytes, dict[bytes, None]] = {}
            for (stem, _), branches in paths.items():
                known = self._by_stem.get(stem, {})
                if unknown := dict.fromkeys(own for own in branches if own not in known):
                    new.setdefault(stem, {}).update(unknown)
            if new:
                self._learn(model, new, {fan.stem.tobytes(): fan for fan in fans})
            found = {
                key: np.array([self._by_stem[key[0]][branch] for branch in branches])
                for key, branches in paths.items()
            }
        return [found[key] for key in keys]

    def _learn(
        self, model: Model, new: dict[bytes, dict[bytes, None]], by_stem: dict[bytes, Fan]
    ) -> None:
        fans = [
            replace(by_stem[stem], branches=Ragged.of([*map(_tokens, own)]))
            for stem, own in new.items()
        ]
        totals = iter(model.engine.score(fans).totals().tolist())
        for stem, branches in new.items():
            self._by_stem.setdefault(stem, {}).update(zip(branches, totals, strict=False))
            self._bytes += len(stem) + sum(len(branch) + _BYTES_AN_ENTRY for branch in branches)


def _tokens(held: bytes) -> np.ndarray:
    return np.frombuffer(held, np.int32)
