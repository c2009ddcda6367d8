"""Exact quantiles and a histogram of more numbers than fit in memory."""

import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

import numpy as np

QUANTILES = 0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 1
_BINS, _BYTES_AT_ONCE, _DIGIT = 24, 1 << 19, 16
_SIGN = np.uint64(1 << 63)


class Distribution:
    """The numbers wait in `file`, which is read a piece at a time."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.count, self._sum = file, 0, 0.0

    def add(self, values: Sequence[float]) -> None:
        self._file.write(np.array(values, np.float64).tobytes())
        self.count, self._sum = self.count + len(values), self._sum + math.fsum(values)

    def figures(self) -> dict[str, Any]:
        places = np.array(QUANTILES) * (self.count - 1)
        below, above = np.split(self._ranked([*np.floor(places), *np.ceil(places)]), 2)
        quantiles = below + (above - below) * (places % 1)
        edges = np.linspace(quantiles[0], quantiles[-1], _BINS + 1)
        counts = sum(np.histogram(piece, edges)[0] for piece in self._pieces())
        return {
            "count": self.count,
            "mean": self._sum / self.count,
            "quantiles": dict(zip(map(str, QUANTILES), quantiles.tolist(), strict=True)),
            "histogram": {"edges": edges.tolist(), "counts": np.asarray(counts).tolist()},
        }

    def _ranked(self, ranks: list[float]) -> np.ndarray:
        """The numbers at these places in sorted order. Each pass finds 16 more of their bits."""
        found, left = np.zeros(len(ranks), np.uint64), np.array(ranks, np.int64)
        for shift in map(np.uint64, range(64 - _DIGIT, -1, -_DIGIT)):
            counts = {start: np.zeros(1 << _DIGIT, np.int64) for start in found}
            for piece in self._pieces():
                bits = piece.view(np.uint64)
                keys = np.where(bits >= _SIGN, ~bits, bits | _SIGN) >> shift  # in the floats' order
                for start, own in counts.items():
                    digits = keys - (start >> shift)
                    own += np.bincount(digits[digits < len(own)].astype(int), minlength=len(own))
            for index, start in enumerate(found):
                digit = np.searchsorted(counts[start].cumsum(), left[index], "right")
                left[index] -= counts[start][:digit].sum()
                found[index] |= np.uint64(digit) << shift
        return np.where(found >= _SIGN, found ^ _SIGN, ~found).view(np.float64)

    def _pieces(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while data := self._file.read(_BYTES_AT_ONCE):
            yield np.frombuffer(data, np.float64)
