"""Prompts' keys and values, kept across calls in a pool of fixed size."""

from collections.abc import Callable, Iterator
from weakref import WeakSet

import numpy as np
import torch

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.attention import KeyValue
from prefixscore._engine.packed.states import StateLease, StatePool
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import NO_INDICES, Indices

_NONE = -1  # the slot of a node that has none, and of a root's parent
_INDEX_BYTES_PER_TOKEN = 48
_MAX_TOKENS = 1 << 17  # every call passes over the whole index, so it stays small


def bytes_per_token(layout: list[KeyValue]) -> int:
    """What one token's keys and values take, over all layers."""
    return sum(t.shape[1:].numel() * t.element_size() for layer in layout for t in layer)


class PrefixCache:
    """A trie with one pool slot for each token, which evicts the least recently used first.

    A token is always used more recently than its descendants, so only leaves are evicted.
    """

    def __init__(
        self, max_bytes: int, layout: list[KeyValue], states: StatePool | None = None
    ) -> None:
        """`layout` gives each layer's shape, dtype and device. A hybrid model has `states` too."""
        self.states = states
        fitting = max_bytes // (bytes_per_token(layout) + _INDEX_BYTES_PER_TOKEN)
        self.capacity = min(fitting, _MAX_TOKENS)
        self.pool = [
            (k.new_empty(self.capacity, *k.shape[1:]), v.new_empty(self.capacity, *v.shape[1:]))
            for k, v in layout
        ]
        self.token, self.parent, self._used = np.zeros((3, self.capacity), np.int64)
        self._clock = 0
        self.leases: WeakSet[Lease] = WeakSet()
        """Those that are open. While a top-k search waits for the device, other calls come in."""
        self.clear()

    def clear(self) -> None:
        self.slots = NO_INDICES
        """The slots in use, in the order of their prefixes' `_hashes`."""
        self._hashes = NO_INDICES
        for lease in self.leases:
            lease.is_void = True
        if self.states:
            self.states.keep_only(self.slots)

    def guess(self, hashes: Indices) -> Indices:
        """For each hash, a slot that has it."""
        if not len(self.slots):
            return np.full(len(hashes), _NONE)
        places = np.minimum(np.searchsorted(self._hashes, hashes), len(self.slots) - 1)
        return np.where(self._hashes[places] == hashes, self.slots[places], _NONE)

    def touch(self, slots: Indices) -> None:
        """Make these the most recently used, the first of them most of all."""
        self._clock += len(slots)
        self._used[slots] = self._clock - np.arange(len(slots))

    def vacate(self, count: int) -> Indices:
        """That many empty slots, or as many as the open leases leave."""
        free = np.ones(self.capacity, bool)
        for lease in self.leases:
            free[lease.slots] = False
        room, evictable = int(free.sum()), np.flatnonzero(free[self.slots])
        if (excess := len(evictable) + min(count, room) - room) > 0:
            oldest = np.argpartition(self._used[self.slots[evictable]], excess - 1)[:excess]
            gone = evictable[oldest]
            self.slots, self._hashes = (np.delete(a, gone) for a in (self.slots, self._hashes))
            if self.states:
                self.states.keep_only(self.slots)
        free[self.slots] = False
        return np.flatnonzero(free)[:count]

    def enter(self, slots: Indices, hashes: Indices, tokens: Indices, parents: Indices) -> None:
        self.token[slots], self.parent[slots] = tokens, parents
        order = np.argsort(hashes)
        places = np.searchsorted(self._hashes, hashes[order])
        self.slots = np.insert(self.slots, places, slots[order])
        self._hashes = np.insert(self._hashes, places, hashes[order])


class Lease:
    """One forest's use of the cache. What it stores stays unseen until `commit`."""

    def __init__(self, cache: PrefixCache, forest: Forest) -> None:
        self._cache, self._forest = cache, forest
        self.is_void = False
        """Whether the cache was emptied meanwhile, so that the new nodes' parents are gone."""
        prompt = forest.prompt_nodes
        self._slot = np.full(len(forest) + 1, _NONE)  # the last entry is for the roots' parent
        self._slot[prompt] = cache.guess(forest.prompt_hashes[prompt])

        # A hash only proposes a slot. It is the node's if every token and parent above it agrees.
        found = prompt[self._slot[prompt] != _NONE]
        slots, parents = self._slot[found], self._slot[forest.parent[found]]
        agrees = (cache.token[slots] == forest.token[found]) & (cache.parent[slots] == parents)
        doubtful = np.concatenate([prompt[self._slot[prompt] == _NONE], found[~agrees]])
        missed = forest.path_sums(doubtful)[prompt] > 0
        self._slot[prompt[missed]] = _NONE
        self._known = prompt[~missed]
        cache.touch(self._slot[forest.largest_first(self._known)])

        # When not all fit, prefer the nodes with most below them: a header before a question.
        cache.leases.add(self)
        vacant = cache.vacate(int(missed.sum()))
        self._new = forest.largest_first(prompt[missed])[: len(vacant)]
        self._slot[self._new] = vacant

        pool = cache.states
        self.states = StateLease(pool, forest, self._slot, self._known) if pool else None
        self.hits = self.states.hits if self.states else self._known
        """The nodes that need not be computed."""

    @property
    def slots(self) -> Indices:
        """Those that it reads or fills."""
        return self._slot[self._slot != _NONE]

    def load(self, nodes: Indices, device: torch.device) -> Iterator[KeyValue]:
        """The keys and values of `nodes`, which are hits, layer after layer."""
        slots = upload(self._slot[nodes], device)
        return ((k.index_select(0, slots), v.index_select(0, slots)) for k, v in self._cache.pool)

    def storer(
        self, nodes: Indices, device: torch.device
    ) -> Callable[[int, KeyValue], None] | None:
        """A function that copies one layer of a pass over `nodes` into their reserved slots."""
        reserved = np.flatnonzero(self._slot[nodes] != _NONE)
        if not len(reserved):
            return None
        rows, slots = upload(np.stack([reserved, self._slot[nodes[reserved]]]), device)

        def store(layer: int, computed: KeyValue) -> None:
            for pool, tensor in zip(self._cache.pool[layer], computed, strict=True):
                pool.index_copy_(0, slots, tensor.index_select(0, rows))

        return store

    def commit(self) -> None:
        self._cache.leases.discard(self)
        if self.states:
            self.states.close(commit=not self.is_void)
        if self.is_void:
            return
        forest, new, slot = self._forest, self._new, self._slot
        parents = slot[forest.parent[new]]
        self._cache.enter(slot[new], forest.prompt_hashes[new], forest.token[new], parents)
        self._cache.touch(slot[forest.largest_first(np.concatenate([self._known, new]))])
