"""Prompts' keys and values, kept across calls in a pool of fixed size."""

from collections import OrderedDict
from collections.abc import Callable, Iterator

import numpy as np
import torch

from prefixscore._engine.attention import KeyValue, upload
from prefixscore._engine.forest import Forest
from prefixscore._engine.paths import Indices

_ROOT, _ABSENT = -1, -2
_INDEX_BYTES_PER_TOKEN = 256
_MAX_TOKENS = 1 << 17  # the index is Python objects: keep it small however small the model


class PrefixCache:
    """A trie with one pool slot for each token, which evicts the least recently used first.

    A token is always used more recently than its descendants, so only leaves are evicted.
    """

    def __init__(self, max_bytes: int, layout: list[KeyValue]) -> None:
        """`layout` gives each layer's shape, dtype and device."""
        widths = (t.shape[1:].numel() * t.element_size() for layer in layout for t in layer)
        self._bytes_per_token = sum(widths) + _INDEX_BYTES_PER_TOKEN
        self.capacity = min(max_bytes // self._bytes_per_token, _MAX_TOKENS)
        self.pool = [
            (k.new_empty(self.capacity, *k.shape[1:]), v.new_empty(self.capacity, *v.shape[1:]))
            for k, v in layout
        ]
        self.slots: OrderedDict[tuple[int, int], int] = OrderedDict()
        """(parent's slot, token) -> slot, oldest first."""
        self.taken = np.zeros(self.capacity, bool)

    def clear(self) -> None:
        self.slots.clear()
        self.taken[:] = False

    @property
    def used_bytes(self) -> int:
        return len(self.slots) * self._bytes_per_token


class Lease:
    """One forest's use of the cache. What it stores stays unseen until `commit`."""

    def __init__(self, cache: PrefixCache, forest: Forest) -> None:
        self._cache, self._forest = cache, forest
        self._slot = np.full(len(forest), _ABSENT)
        prompt = forest.prompt_nodes()
        self._slot[prompt] = self._look_up(prompt)
        self.hits = prompt[self._slot[prompt] >= 0]
        self._touch(self.hits)

        # When not all fit, prefer the nodes with most below them: a header before a question.
        misses = self._largest_first(prompt[self._slot[prompt] < 0])
        self._new = misses[: cache.capacity - len(self.hits)]
        for _ in range(len(cache.slots) + len(self._new) - cache.capacity):
            cache.taken[cache.slots.popitem(last=False)[1]] = False
        self._slot[self._new] = np.flatnonzero(~cache.taken)[: len(self._new)]

    def load(self, nodes: Indices, device: torch.device) -> Iterator[KeyValue]:
        """The keys and values of `nodes`, which are hits, layer after layer."""
        slots = upload(self._slot[nodes], device)
        return ((k.index_select(0, slots), v.index_select(0, slots)) for k, v in self._cache.pool)

    def storer(
        self, nodes: Indices, device: torch.device
    ) -> Callable[[int, KeyValue], None] | None:
        """A function that copies one layer of a pass over `nodes` into their reserved slots."""
        reserved = np.flatnonzero(self._slot[nodes] >= 0)
        if not len(reserved):
            return None
        rows, slots = upload(np.stack([reserved, self._slot[nodes[reserved]]]), device)

        def store(layer: int, computed: KeyValue) -> None:
            for pool, tensor in zip(self._cache.pool[layer], computed, strict=True):
                pool.index_copy_(0, slots, tensor.index_select(0, rows))

        return store

    def commit(self) -> None:
        self._cache.taken[self._slot[self._new]] = True
        self._touch(np.sort(np.concatenate([self.hits, self._new])))

    def _look_up(self, nodes: Indices) -> list[int]:
        chain, found = {-1: _ROOT}, []
        for token, depth in self._steps(nodes):
            chain[depth] = self._cache.slots.get((chain[depth - 1], token), _ABSENT)
            found.append(chain[depth])
        return found

    def _touch(self, nodes: Indices) -> None:
        """Enter `nodes`, which are sorted and include their ancestors, as the most recent."""
        chain, entries = {-1: _ROOT}, []
        for (token, depth), slot in zip(
            self._steps(nodes), self._slot[nodes].tolist(), strict=True
        ):
            chain[depth] = slot
            entries.append(((chain[depth - 1], token), slot))
        for position in np.searchsorted(nodes, self._largest_first(nodes)[::-1]).tolist():
            key, slot = entries[position]
            self._cache.slots[key] = slot
            self._cache.slots.move_to_end(key)

    def _steps(self, nodes: Indices) -> Iterator[tuple[int, int]]:
        forest = self._forest
        return zip(forest.token[nodes].tolist(), forest.depth[nodes].tolist(), strict=True)

    def _largest_first(self, nodes: Indices) -> Indices:
        """Ordered by the size of their subtrees, which puts every node after its ancestors."""
        return nodes[np.argsort(nodes - self._forest.end[nodes], kind="stable")]
