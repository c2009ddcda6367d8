"""A batch of token paths as a trie, laid out flat in depth-first order."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from prefixscore._engine.trie.fans import Fan, Taps, branch_counts
from prefixscore._engine.trie.pictures import Picture
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices, Ragged, offsets_of, spans


@dataclass(frozen=True)
class Forest:
    """One node for each distinct prefix. Node `i` sees node `j` exactly when `j <= i < end[j]`."""

    token: Indices
    depth: Indices
    end: Indices
    parent: Indices
    """-1 for a root."""
    reads: Indices
    """The nodes whose output is wanted, path after path."""
    offsets: Indices
    """Path `p` owns `reads[offsets[p]:offsets[p + 1]]`."""
    targets: Indices
    """For each read, the token that it scores."""
    top: int | None
    """How many of the likeliest tokens each read also gives. With None it gives a hidden state."""
    taps: Taps = ()
    pictures: Sequence[Picture] = ()

    def __len__(self) -> int:
        return len(self.token)

    def viewers(self, keys: Indices, queries: Indices) -> tuple[Indices, Indices]:
        """The sorted nodes `queries[first[k]:stop[k]]` are those that see the node `keys[k]`."""
        return np.searchsorted(queries, keys), np.searchsorted(queries, self.end[keys])

    def seen_by(self, keys: Indices, queries: Indices) -> Flags:
        """Which of the nodes `keys` are seen by at least one of the sorted nodes `queries`."""
        first, stop = self.viewers(keys, queries)
        return first < stop

    def path_to(self, node: int) -> Indices:
        """The node's ancestors, and last itself."""
        return np.flatnonzero(self.end[: node + 1] > node)

    def path_sums(self, nodes: Indices, values: np.ndarray | int = 1) -> np.ndarray:
        """For every node, the sum of `values` over those of `nodes` that it sees."""
        steps = np.zeros(len(self) + 1, np.int64)
        np.add.at(steps, nodes, values)
        np.subtract.at(steps, self.end[nodes], values)
        return np.cumsum(steps[:-1])

    def largest_first(self, nodes: Indices) -> Indices:
        """Ordered by the size of their subtrees, which puts every node after its ancestors."""
        return nodes[np.argsort(nodes - self.end[nodes], kind="stable")]

    @cached_property
    def prompt_nodes(self) -> Indices:
        """The nodes before any read: nothing is needed of them but their keys and values."""
        return np.flatnonzero(self.path_sums(self.reads) == 0)

    @cached_property
    def prompt_hashes(self) -> Indices:
        """For every node, a hash of the prompt nodes that it sees."""
        nodes = self.prompt_nodes
        return self.path_sums(nodes, _mixed(self.token[nodes], self.depth[nodes]))

    @cached_property
    def reads_by_node(self) -> tuple[Indices, Indices]:
        """Node `i` serves the reads numbered `order[offsets[i]:offsets[i + 1]]`."""
        order = np.argsort(self.reads, kind="stable")
        return order, offsets_of(np.bincount(self.reads, minlength=len(self)))


def scoring_forest(fans: Sequence[Fan], top: int | None = 0, taps: Taps = ()) -> Forest:
    """Sort the paths. Each then adds a node for every token past what the one before shares."""
    branches = Ragged.joined([fan.branches for fan in fans])
    if top is None:
        read_counts = branches.lengths if taps else np.ones_like(branches.lengths)
        targets = NO_INDICES
    else:  # a token is scored by the node before it, so a path's last token is never fed
        read_counts, targets = branches.lengths, branches.values.astype(np.int64)
        branches = branches.take(np.arange(len(branches)), drop=1)

    stems, owner, branches = _regrouped(fans, branches)
    order = branches.order()
    order = order[np.argsort(owner[order], kind="stable")]
    owner, branches = owner[order], branches.take(order)

    stem_length = stems.lengths[owner]
    length = stem_length + branches.lengths
    shared = np.where(
        np.diff(owner, prepend=-1) > 0,
        stems.shared_with_previous()[owner],
        stem_length + branches.shared_with_previous(),
    )
    added = length - shared
    edges, depth = offsets_of(added), spans(shared, added)

    from_stem = np.maximum(stem_length - shared, 0)
    from_branch = added - from_stem
    starts = stems.offsets[owner] + shared, len(stems.values) + branches.offsets[1:] - from_branch
    places = spans(np.stack(starts, 1).ravel(), np.stack([from_stem, from_branch], 1).ravel())
    token = np.concatenate([stems.values, branches.values], dtype=np.int64)[places]

    # A path closes the nodes that the next one does not share. At each depth, nodes close in the
    # order in which they opened.
    kept = np.append(shared[1:], 0)
    by_depth, end = _by_depth(depth), np.empty_like(depth)
    end[by_depth] = np.repeat(edges[1:], length - kept)[_by_depth(spans(kept, length - kept))]

    ranks = depth[by_depth] * len(depth) + by_depth

    def last_opened(depths: Indices, before: Indices) -> Indices:
        return by_depth[np.searchsorted(ranks, depths * len(depth) + before) - 1]

    parent, opens = np.arange(len(depth)) - 1, edges[:-1][added > 0]
    parent[opens] = np.where(depth[opens] > 0, last_opened(depth[opens] - 1, opens), -1)

    offsets, counts = offsets_of(read_counts), read_counts[order]
    reads = np.empty(offsets[-1], np.int64)
    reads[spans(offsets[order], counts)] = last_opened(
        spans(length - counts, counts), np.repeat(edges[1:], counts)
    )
    if pictures := [picture for fan in fans for picture in fan.pictures]:
        targets = targets.clip(0)  # a conversation's later images are read, but have no label
    forest = Forest(token, depth, end, parent, reads, offsets, targets, top, taps, pictures)
    _ = forest.prompt_hashes, forest.reads_by_node  # now, and not while the model waits for them
    return forest


def _regrouped(fans: Sequence[Fan], branches: Ragged) -> tuple[Ragged, Indices, Ragged]:
    """The distinct stems in order, each path's stem among them, and each path's branch.

    Where a stem begins another, its branches could run along that one. Such paths are split anew:
    after a stem that begins no other, or else at their very end.
    """
    keys, counts = [fan.stem.tobytes() for fan in fans], branch_counts(fans)
    distinct = sorted(set(keys))
    nested = {key for key, following in pairwise(distinct) if following.startswith(key)}
    if nested:
        solid = [key for key in distinct if key not in nested]
        fan_keys, keys, parts = keys, [], []
        for key, paths in zip(fan_keys, pairwise(offsets_of(counts)), strict=True):
            own = branches.take(np.arange(*paths))
            if key not in nested:
                keys.append(key)
                parts.append(own)
                continue
            for branch in own:
                whole = key + branch.tobytes()
                nearest = solid[bisect_right(solid, whole) - 1]
                keys.append(nearest if whole.startswith(nearest) else whole)
                parts.append(Ragged.of([np.frombuffer(whole[len(keys[-1]) :], np.int32)]))
        branches, counts = Ragged.joined(parts), np.array([len(part) for part in parts])
        distinct = sorted(set(keys))
    numbers = {key: number for number, key in enumerate(distinct)}
    stems = Ragged.of([np.frombuffer(key, np.int32) for key in distinct])
    return stems, np.repeat([numbers[key] for key in keys], counts), branches


def _by_depth(depth: Indices) -> Indices:
    return np.argsort(depth.astype(np.min_scalar_type(depth.max())), kind="stable")  # a radix sort


def _mixed(tokens: Indices, depths: Indices) -> Indices:
    """A well-spread number for each token at its depth. A prefix's hash is the sum of these."""
    mixed = (depths << 32 ^ tokens) + 1
    for _ in range(2):
        mixed *= 0x2545F4914F6CDD1D
        mixed ^= mixed >> 29
    return mixed
