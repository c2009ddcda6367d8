"""Where each node of a pass gets its recurrent state from. This plans, and touches no tensor.

A recurrent state is large: about as much as 30 tokens' inputs to its layer. So a pass hands on a
state only after a long run of nodes. Below a state it hands on inputs, and the next pass goes
through those again. A thousand open branches then cost a thousand inputs, not a thousand states.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices, offsets_of

_NONE = -1


@dataclass(frozen=True, eq=False)
class Carried:
    """What recurrent layers have of earlier passes. Each node of `inputs` is a root, or its
    parent is in one of the two."""

    states: Indices
    inputs: Indices


NOTHING_CARRIED = Carried(NO_INDICES, NO_INDICES)


class Lineage:
    """Some nodes as trees, each below one of the states at hand. State 0 is the empty one.

    A node's `row` is its index in `nodes`. Its place is its index in depth-first order, with all
    that is below one state together. Place `i` descends from `j` exactly when `j <= i < end[j]`.
    """

    def __init__(self, forest: Forest, states: Indices, nodes: Indices) -> None:
        order, source = np.argsort(nodes), np.zeros(len(nodes), np.int64)
        for index in np.argsort(states):  # a deeper state takes its nodes from one above it
            first, stop = np.searchsorted(nodes[order], [states[index], forest.end[states[index]]])
            source[first:stop] = index + 1
        together = np.argsort(source, kind="stable")
        self.row, self.source = order[together], source[together]
        self.place = np.argsort(self.row)
        self.node = node = nodes[self.row]
        self.depth = forest.depth[node]

        base, parent = self.source * len(forest), forest.parent[node]
        self.end = np.searchsorted(base + node, base + forest.end[node])
        is_top = parent == np.append(_NONE, states)[self.source]
        self.parent = np.where(is_top, _NONE, np.searchsorted(base + node, base + parent))

    def worth_keeping(self, wanted: Flags, run: int) -> tuple[Indices, Indices]:
        """The places whose states, and those whose inputs, let the `wanted` ones be continued.

        A state stands in for each `run` or more places that follow each other with no branch.
        """
        before = offsets_of(wanted.astype(np.int64))
        places = np.flatnonzero(before[self.end] > before[:-1])
        children = np.bincount(self.parent[places] + 1, minlength=len(wanted) + 1)[1:]
        ends = np.flatnonzero((wanted | (children > 1))[places])
        lengths = np.diff(ends, prepend=-1)
        return places[ends[lengths >= run]], places[np.repeat(lengths < run, lengths)]

    def chunks(self, size: int) -> Iterator[tuple[int, int]]:
        """Runs of at most `size` places that each hang from one state, as (start, stop)."""
        is_top = self.parent == _NONE
        last_sibling = np.searchsorted(self.source, self.source, side="right")
        limits = np.where(is_top, last_sibling, self.end[self.parent])
        places = np.arange(len(limits))
        is_only_child = (self.parent == places - 1) & (self.end == limits)
        # A cut inside a subtree leaves a short chunk for its rest, so cut between siblings.
        costs = np.where(is_only_child, self.depth.max() + 1, self.depth)
        start = 0
        while start < len(limits):
            stop = int(limits[start])
            if stop > start + size:
                stop = start + size - int(costs[start + size : start + size // 2 : -1].argmin())
            yield start, stop
            start = stop


@dataclass(frozen=True, eq=False)
class Handover:
    """One pass's part in that. Its rows are the inputs that it was handed, and then its own nodes.
    Its states are the empty one, those that it was handed, and then those that it forms."""

    lineage: Lineage
    """Only of the rows that it must go through."""
    rows: Indices
    """For each place, its row."""
    own: Indices
    """The places of its own nodes."""
    given: int
    """How many states it starts with."""
    formed: Indices
    """The places after which it forms a state."""
    kept_rows: Indices
    kept_states: Indices
    kept: Carried
    stored_states: Indices
    """Those for the prefix cache."""


def plan_handover(
    forest: Forest,
    own: Indices,
    held: Carried,
    *,
    cached: Indices,
    to_cache: Indices,
    continued: Flags,
    run: int,
) -> Handover:
    """`cached` are the nodes whose states the prefix cache has, and it wants those of `to_cache`.
    `continued` tells, for each node of the forest, whether a later pass has a child of it."""
    states, nodes = np.concatenate([cached, held.states]), np.concatenate([held.inputs, own])
    whole = Lineage(forest, states, nodes)
    new_states, inputs = whole.worth_keeping(continued[whole.node], run)
    new_states = whole.node[new_states]
    is_kept = continued[held.states] | np.isin(held.states, forest.parent[whole.node[inputs]])
    kept = Carried(np.concatenate([held.states[is_kept], new_states]), whole.node[inputs])

    formed = np.union1d(new_states, to_cache)
    rows = np.flatnonzero(forest.seen_by(nodes, np.union1d(own, formed)))
    lineage = whole if len(rows) == len(nodes) else Lineage(forest, states, nodes[rows])
    by_node, given = np.argsort(lineage.node), len(states) + 1
    old_states = 1 + len(cached) + np.flatnonzero(is_kept)
    return Handover(
        lineage,
        rows=rows[lineage.row],
        own=lineage.place[-len(own) :],
        given=given,
        formed=by_node[np.searchsorted(lineage.node[by_node], formed)],
        kept_rows=whole.row[inputs],
        kept_states=np.concatenate([old_states, given + np.searchsorted(formed, new_states)]),
        kept=kept,
        stored_states=given + np.searchsorted(formed, to_cache),
    )
