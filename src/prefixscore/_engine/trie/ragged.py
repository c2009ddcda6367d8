"""Many token sequences of different lengths in one array, so that no loop runs over them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

NO_TOKENS: Tokens = np.empty(0, np.int32)
NO_INDICES: Indices = np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Ragged:
    """`[[7], [], [8, 9]]` has the values `[7, 8, 9]` and the lengths `[1, 0, 2]`."""

    values: Tokens
    lengths: Indices

    @staticmethod
    def of(sequences: Sequence[Tokens]) -> "Ragged":
        lengths = np.fromiter(map(len, sequences), np.int64, len(sequences))
        return Ragged(np.concatenate([NO_TOKENS, *sequences], dtype=np.int32), lengths)

    @staticmethod
    def joined(parts: Sequence["Ragged"]) -> "Ragged":
        values = np.concatenate([NO_TOKENS, *(part.values for part in parts)])
        return Ragged(values, np.concatenate([NO_INDICES, *(part.lengths for part in parts)]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Tokens]:
        return iter(np.split(self.values, self.offsets[1:])[:-1])

    @cached_property
    def offsets(self) -> Indices:
        return offsets_of(self.lengths)

    @cached_property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @cached_property
    def highest(self) -> int:
        return int(self.values.max(initial=0))

    def take(self, chosen: Indices, *, skip: int = 0, drop: int = 0) -> "Ragged":
        """The `chosen` sequences, without their first `skip` and last `drop` tokens."""
        lengths = self.lengths[chosen] - (skip + drop)
        return Ragged(self.values[spans(self.offsets[chosen] + skip, lengths)], lengths)

    def order(self) -> Indices:
        """An order in which sequences with the same start are neighbours, and prefixes lead."""
        buffers = [None, pa.py_buffer(self.offsets * 4), pa.py_buffer(self.values)]
        as_bytes = pa.Array.from_buffers(pa.large_binary(), len(self), buffers)
        return pc.sort_indices(as_bytes).to_numpy().astype(np.int64)

    def shared_with_previous(self) -> Indices:
        """For each sequence, how many leading tokens it has in common with the one before."""
        limits = np.minimum(self.lengths, np.append(0, self.lengths[:-1]))
        return self._matching(self.values, np.append(0, self.offsets[:-2]), limits)

    def shared_with(self, tokens: Tokens) -> Indices:
        """For each sequence, how many leading tokens it has in common with `tokens`."""
        limits = np.minimum(self.lengths, len(tokens))
        return self._matching(tokens, np.zeros_like(limits), limits)

    def _matching(self, others: Tokens, starts: Indices, limits: Indices) -> Indices:
        differs = self.values[spans(self.offsets[:-1], limits)] != others[spans(starts, limits)]
        places, firsts = np.append(np.flatnonzero(differs), len(differs)), offsets_of(limits)[:-1]
        return np.minimum(places[np.searchsorted(places, firsts)] - firsts, limits)


def offsets_of(lengths: Indices) -> Indices:
    """Where each run starts when they are laid end to end, and last the total."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(starts: Indices, lengths: Indices) -> Indices:
    """The ranges of these starts and lengths, end to end: [5, 0] and [2, 3] give 5 6 0 1 2."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def common_prefix(a: Tokens, b: Tokens) -> int:
    """The number of leading tokens that `a` and `b` share."""
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
