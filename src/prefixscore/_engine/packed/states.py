"""A hybrid model's share of the prefix cache: recurrent states after a few of the cached tokens.

A state cannot be cut back to an earlier token, so a prompt is only reused up to such a place.
"""

from collections.abc import Callable, Iterator
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.recurrence import Memory, state_bytes
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

_NONE = -1
_MOST_STATES = 4096
_MILESTONE = 128  # tokens; a prompt that is seen only once does not show where the next will part


class StatePool:
    """A pool of fixed size, which evicts the least recently used state first."""

    def __init__(self, max_bytes: int, layout: list[Memory], spacing: int = 16) -> None:
        """A state is kept only if it saves `spacing` tokens more than the one above it."""
        self.capacity, self.spacing = min(max_bytes // state_bytes(layout), _MOST_STATES), spacing
        self.most_new = -(-self.capacity // 4)
        """How many one call may add. Its guesses must not flush the states that others use."""
        self.pool = [states.new_empty(self.capacity, *states.shape[1:]) for states, _ in layout]
        self.token_slot = np.full(self.capacity, _NONE)
        """For each state, where the prefix cache has the token that it follows."""
        self.used, self.clock = np.zeros(self.capacity, np.int64), 0
        self.leases: WeakSet[StateLease] = WeakSet()

    def keep_only(self, token_slots: Indices) -> None:
        self.token_slot[~np.isin(self.token_slot, token_slots)] = _NONE

    def vacate(self, count: int) -> Indices:
        """That many empty slots, or as many as the open leases leave."""
        free = np.ones(self.capacity, bool)
        for lease in self.leases:
            free[lease.slots] = False
        ages = np.where(self.token_slot == _NONE, -1, self.used)[free]
        slots = np.flatnonzero(free)[np.argsort(ages, kind="stable")[:count]]
        self.token_slot[slots] = _NONE
        return slots


class StateLease:
    """One forest's use of the pool."""

    def __init__(
        self, pool: StatePool, forest: Forest, token_slot: Indices, known: Indices
    ) -> None:
        """`token_slot` has each node's slot in the prefix cache, which has the `known` already."""
        self._pool, self._forest, self._token_slot = pool, forest, token_slot
        self._slot = np.full(len(forest), _NONE)
        _, nodes, slots = np.intersect1d(token_slot[known], pool.token_slot, return_indices=True)
        self._found = np.sort(known[nodes])
        self._slot[known[nodes]] = slots
        self.hits = self._spared(known)

        pool.leases.add(self)
        wanted = self._worth_keeping(known)
        vacant = pool.vacate(len(wanted))
        self._slot[wanted[: len(vacant)]] = vacant
        self._new = np.sort(wanted[: len(vacant)])

    @property
    def slots(self) -> Indices:
        """Those that it reads or fills."""
        return self._slot[self._slot != _NONE]

    def continued_by(self, nodes: Indices) -> Indices:
        """The parents of these nodes whose states are in the pool."""
        return np.intersect1d(self._found, self._forest.parent[nodes])

    def wanted_of(self, nodes: Indices) -> Indices:
        return np.intersect1d(self._new, nodes)

    def load(self, nodes: Indices, device: torch.device) -> Iterator[Tensor]:
        slots = upload(self._slot[nodes], device)
        return (layer.index_select(0, slots) for layer in self._pool.pool)

    def storer(self, nodes: Indices, device: torch.device) -> Callable[[int, Tensor], None]:
        slots = upload(self._slot[nodes], device)

        def store(layer: int, states: Tensor) -> None:
            self._pool.pool[layer].index_copy_(0, slots, states)

        return store

    def close(self, *, commit: bool) -> None:
        pool = self._pool
        pool.leases.discard(self)
        if commit:
            pool.token_slot[self._slot[self._new]] = self._token_slot[self._new]
            # The more that is below a state, the likelier it is to be used again.
            nodes = self._forest.largest_first(np.concatenate([self._found, self._new]))
            pool.clock += len(nodes)
            pool.used[self._slot[nodes]] = pool.clock - np.arange(len(nodes))

    def _spared(self, known: Indices) -> Indices:
        """The known nodes from which every way down meets a state before any unknown node."""
        forest = self._forest
        level = forest.path_sums(self._found)
        level[self._found] = _NONE
        is_needed = np.ones(len(forest), bool)
        is_needed[known] = False
        unknown = np.flatnonzero(is_needed)
        for number in np.setdiff1d(level[known], _NONE):
            alike = known[level[known] == number]
            is_needed[alike] = forest.seen_by(alike, unknown[level[unknown] == number])
        return np.flatnonzero(~is_needed)

    def _worth_keeping(self, known: Indices) -> Indices:
        """First where prompts part, here or from earlier calls. Then their ends and milestones."""
        forest, has_slot = self._forest, self._token_slot[:-1] != _NONE
        nodes = np.setdiff1d(np.flatnonzero(has_slot), self.hits)
        is_known = np.isin(np.arange(len(forest)), known)
        # A prompt node always has a child, which follows it.
        parts = (forest.end[nodes + 1] != forest.end[nodes]) | is_known[nodes] & ~is_known[
            nodes + 1
        ]
        ends = ~has_slot[nodes + 1] | ((forest.depth[nodes] + 1) % _MILESTONE == 0)
        guesses = nodes[ends & ~parts]
        guesses = guesses[np.argsort(-forest.depth[guesses], kind="stable")]

        saved, kept = np.zeros(len(forest), np.int64), list[int]()
        for node in self._found:
            saved[node : forest.end[node]] = forest.depth[node] + 1
        for node in np.concatenate([forest.largest_first(nodes[parts]), guesses]):
            if len(kept) == self._pool.most_new:
                break
            tokens, below = forest.depth[node] + 1, saved[node : forest.end[node]]
            if tokens - below[0] >= self._pool.spacing:
                kept.append(node)
                np.maximum(below, tokens, out=below)
        return np.array(kept, np.int64)
