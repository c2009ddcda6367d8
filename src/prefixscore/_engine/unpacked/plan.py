"""Where a forest is worth forking. This plans the forked mode's forwards, and touches no tensor.

A forward takes a batch of paths that all start at one depth, each from a copy of the model's cache.
Padding spoils that cache, so only a batch of equal lengths can be continued.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Flags, Indices, offsets_of


@dataclass(frozen=True)
class Costs:
    """What a forward costs beyond its tokens, in tokens."""

    forward: int
    row: int = 0
    """For each row of several tokens. A recurrent layer pads those to a whole chunk."""
    step: int = 0
    """For each row of one token."""


@dataclass(frozen=True)
class Path:
    row: int
    """The row of the batch before, which it continues."""
    nodes: Indices


@dataclass(frozen=True)
class Group:
    """Paths that can be batched in the order given."""

    paths: list[Path]
    continued: bool


class Trees:
    """Some of a forest's `nodes`, which form subtrees. A forward must end at each of the `cuts`."""

    def __init__(self, forest: Forest, nodes: Indices, cuts: Flags, costs: Costs) -> None:
        self._nodes, self._costs = nodes, costs
        own = np.arange(len(nodes))
        self._end = end = np.searchsorted(nodes, forest.end[nodes])
        self._is_leaf = end == own + 1
        stops = np.flatnonzero(self._is_leaf | cuts[nodes] | (np.roll(end, -1) != end))
        self._chain = stops[np.searchsorted(stops, own)] + 1 - own

        def in_subtree(values: np.ndarray) -> Indices:
            sums = offsets_of(values)
            return sums[end] - sums[own]

        self._size, self._leaves = end - own, in_subtree(self._is_leaf)
        self._repeats = in_subtree(self._leaves - 1)  # what one path for each leaf would waste
        self._has_cut = in_subtree(cuts[nodes]) > 0

    def roots(self) -> Indices:
        return self._nodes[self._siblings(0, len(self._nodes))]

    def children(self, node: int) -> Indices:
        own = int(np.searchsorted(self._nodes, node))
        return self._nodes[self._siblings(own + 1, self._end[own])]

    def groups(self, heads: Indices, rows: list[int]) -> list[Group]:
        """How to begin on the subtrees of `heads`, which have one depth. The largest is last.

        Whoever takes them in that order holds a number of caches that is only logarithmic.
        """
        costs, row_of = self._costs, dict(zip(self._own(heads), rows, strict=True))
        by_chain: defaultdict[int, list[int]] = defaultdict(list)
        for head in row_of:
            if self._has_cut[head] or self._repeats[head] > costs.row:
                by_chain[self._chain[head]].append(head)
        advancing = {
            length: alike
            for length, alike in by_chain.items()
            if self._has_cut[alike].any()
            or self._repeats[alike].sum() > costs.forward + costs.row * len(alike)
        }
        rest = row_of.keys() - {head for alike in advancing.values() for head in alike}
        savings = {head: saved for head in rest if (saved := self._saved_by_steps(head)) > 0}
        if savings and (1 in advancing or sum(savings.values()) > costs.forward):
            advancing.setdefault(1, []).extend(savings)
            rest -= savings.keys()

        whole = [Path(row_of[head], nodes) for head in sorted(rest) for nodes in self._paths(head)]
        groups = [Group(sorted(whole, key=lambda path: -len(path.nodes)), False)] if whole else []
        for length, alike in sorted(advancing.items(), key=lambda item: self._size[item[1]].max()):
            alike.sort(key=lambda head: self._size[head])
            groups.append(
                Group([Path(row_of[h], self._nodes[h : h + length]) for h in alike], True)
            )
        return groups

    def _saved_by_steps(self, head: int) -> int:
        """By going through its subtree a token at a time, against one path for each leaf."""
        size, costs = self._size[head], self._costs
        return self._repeats[head] + self._leaves[head] * costs.row - size * costs.step

    def _paths(self, head: int) -> Iterator[Indices]:
        below = slice(head, self._end[head])
        for leaf in head + np.flatnonzero(self._is_leaf[below]):
            yield self._nodes[head : leaf + 1][self._end[head : leaf + 1] > leaf]

    def _siblings(self, first: int, stop: int) -> list[int]:
        found = []
        while first < stop:
            found.append(first)
            first = self._end[first]
        return found

    def _own(self, nodes: Indices) -> list[int]:
        return np.searchsorted(self._nodes, nodes).tolist()


def batch_rows(lengths: Indices, most_rows: int, costs: Costs) -> int:
    """How many of these paths, longest first, to run at once: until padding costs a forward."""
    padding = np.cumsum(lengths[0] - lengths[: max(1, most_rows)])
    return int(np.searchsorted(padding, costs.forward, side="right"))


def padded(paths: list[np.ndarray]) -> np.ndarray:
    """[paths, longest]. Each repeats its own last item, so that no foreign token can spoil it."""
    columns = np.arange(max(map(len, paths)))
    return np.stack([path.take(columns, mode="clip") for path in paths])
