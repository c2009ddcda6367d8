"""A batch of token sequences as a trie, laid out flat in depth-first order."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.paths import Indices, Tokens, common_prefix


@dataclass(frozen=True)
class Forest:
    """One node for each distinct prefix. Node `i` sees node `j` exactly when `j <= i < end[j]`."""

    token: Indices
    depth: Indices
    end: Indices
    reads: Indices
    """The nodes whose output is wanted, sequence after sequence."""
    offsets: Indices
    """Sequence `s` owns `reads[offsets[s]:offsets[s + 1]]`."""

    def __len__(self) -> int:
        return len(self.token)

    def seen_by(self, keys: Indices, queries: Indices) -> NDArray[np.bool_]:
        """Which of the nodes `keys` are seen by at least one of the sorted nodes `queries`."""
        return np.searchsorted(queries, keys) < np.searchsorted(queries, self.end[keys])

    def prompt_nodes(self) -> Indices:
        """The nodes before any read: nothing is needed of them but their keys and values."""
        size = len(self) + 1
        opened = np.bincount(self.reads, minlength=size)
        closed = np.bincount(self.end[self.reads], minlength=size)
        return np.flatnonzero(np.cumsum(opened - closed)[:-1] == 0)


def build_forest(sequences: Sequence[Tokens], first_reads: Sequence[int]) -> Forest:
    """Merge `sequences`, each of which is read from its position in `first_reads` to its end."""
    # Any lexicographic order makes neighbours of shared prefixes, and bytes compare fastest.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    ordered = [sequences[index] for index in order]
    shared = [0, *map(common_prefix, ordered, ordered[1:])]
    token = np.concatenate([tokens[skip:] for tokens, skip in zip(ordered, shared, strict=True)])

    lengths = np.array([len(tokens) for tokens in sequences])
    offsets = np.concatenate([[0], np.cumsum(lengths - first_reads)])
    reads = np.empty(offsets[-1], np.int64)
    depth, end = np.empty(len(token), np.int64), np.empty(len(token), np.int64)
    counting = np.arange(len(token))
    chain = np.empty(lengths.max(), np.int64)  # the current sequence's node at each depth
    size = length = 0
    for index, skip in zip(order, shared, strict=True):
        end[chain[skip:length]] = size
        length = len(sequences[index])
        grown = size + length - skip
        chain[skip:length] = counting[size:grown]
        depth[size:grown] = counting[skip:length]
        reads[offsets[index] : offsets[index + 1]] = chain[first_reads[index] : length]
        size = grown
    end[chain[:length]] = size
    return Forest(token.astype(np.int64), depth, end, reads, offsets)
