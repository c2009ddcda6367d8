"""The forked mode: a forest is walked with the model's own cache, which is copied at branches."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.memory import Budget
from prefixscore._engine.device.transfers import upload
from prefixscore._engine.run import Run, SharedMode
from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import NO_INDICES, Indices
from prefixscore._engine.unpacked.plan import Costs, Group, Path, Trees, batch_rows, padded
from prefixscore._engine.unpacked.states import State, StateCache, StateSize, fork

_MOST_PAUSES = 3  # every round of a search costs each row a forward
_STATES_READ_AT_ONCE = 512

_Work = tuple[State | None, Group]


@dataclass(kw_only=True)
class ForkedMode(SharedMode):
    """What a search holds is counted in bytes."""

    cache: StateCache | None = None
    costs: Costs
    size: StateSize
    batch_bytes: int
    """The most that the state of one batch may take."""

    @property
    def least_stride(self) -> int:
        return self.costs.forward

    def start(self, forest: Forest) -> Run:
        return _ForkedRun(self, forest)

    def held_for(self, fan: Fan, beside: Iterable[Fan]) -> int:
        return self.size.at(len(fan.stem))

    def for_float32(self) -> "ForkedMode":
        budget = Budget(-(-self.budget.tokens // 2))
        return replace(self, budget=budget, batch_bytes=self.batch_bytes // 2, cache=None)


class _ForkedRun(Run):
    def __init__(self, mode: ForkedMode, forest: Forest) -> None:
        super().__init__(forest)
        self._mode, self._pauses = mode, 0
        self._unread: list[tuple[Indices, Tensor]] = []
        self._after: dict[int, State] = mode.cache.find(forest) if mode.cache else {}
        """States of one row, by the node that they follow."""
        self._to_cache = np.zeros(len(forest), bool)
        if mode.cache:
            hits = sorted(self._after)
            self._to_cache = mode.cache.worth_keeping(forest, hits, mode.costs.forward)
            self.done = forest.seen_by(np.arange(len(forest)), np.array(hits, np.int64))
        self._cached, self._cuts = int(self.done.sum()), self._to_cache.copy()

    def compute(self, nodes: Indices, later: Indices = NO_INDICES) -> None:
        forest = self.forest
        if len(later):
            stem_ends = np.unique(forest.reads[forest.offsets[:-1]])
            self._cuts[stem_ends[forest.seen_by(stem_ends, later)]] = True
            self._pauses += 1
        for trees in list(self._trees_for(nodes[~self.done[nodes]])):
            roots = trees.roots()
            for parent in np.unique(forest.parent[roots]):
                heads = roots[forest.parent[roots] == parent]
                self._walk(trees, self._after.get(parent), trees.groups(heads, [0] * len(heads)))
        self._read_unread()

    def can_pause_after(self, nodes: Indices) -> bool:
        return self._pauses < _MOST_PAUSES

    def close(self) -> None:
        self._after.clear()
        self._mode.stats.cached_tokens += self._cached

    def _trees_for(self, wanted: Indices) -> Iterator[Trees]:
        """The wanted nodes, with their ancestors back to the nearest state that is at hand."""
        forest, starts = self.forest, np.array(list(self._after), np.int64)
        level = forest.path_sums(starts)
        level[starts] = -1
        for number in np.unique(level[wanted]):
            nodes = np.flatnonzero(level == number)
            nodes = nodes[forest.seen_by(nodes, wanted[level[wanted] == number])]
            yield Trees(forest, nodes, self._cuts, self._mode.costs)

    def _walk(self, trees: Trees, start: State | None, groups: list[Group]) -> None:
        budget = self._mode.budget
        waiting: list[_Work] = [(start, group) for group in reversed(groups)]
        while waiting:
            source, group = waiting[-1]
            paths = group.paths[: self._fitting(group.paths)]
            advance = partial(self._advance, trees, source, replace(group, paths=paths))
            tokens = min(budget.tokens, len(paths) * len(paths[0].nodes))
            if (following := budget.attempt(advance, tokens)) is None:
                continue
            budget.passed()
            waiting.pop()
            if rest := group.paths[len(paths) :]:
                waiting.append((source, replace(group, paths=rest)))
            waiting += reversed(following)
            del following

    def _fitting(self, paths: list[Path]) -> int:
        mode, first = self._mode, paths[0].nodes
        tokens = len(first) + (mode.costs.row if len(first) > 1 else 0)
        size = mode.size.at(self.forest.depth[first[-1]] + 1)
        most = max(1, min(mode.budget.tokens // tokens, mode.batch_bytes // size))
        return batch_rows(np.array([len(path.nodes) for path in paths[:most]]), most, mode.costs)

    def _advance(self, trees: Trees, source: State | None, batch: Group) -> list[_Work]:
        """Run one batch, and give the work that continues it. `source` is left as it was."""
        mode, device = self._mode, self._mode.backbone.device
        if sum(len(nodes) for nodes, _ in self._unread) >= _STATES_READ_AT_ONCE:
            self._read_unread()
        nodes, rows = padded([p.nodes for p in batch.paths]), np.array([p.row for p in batch.paths])
        state = None if source is None else fork(source, upload(rows, device))
        pieces = min(-(-nodes.size // mode.budget.tokens), nodes.shape[1])
        for piece in np.array_split(nodes, pieces, axis=1):
            tokens = upload(self.forest.token[piece], device)
            with mode.backbone.tapped(self.forest.taps):
                keep = batch.continued or pieces > 1
                hidden, state = mode.backbone.run_on(state, tokens, keep=keep)
            mode.stats.computed_tokens += piece.size
            self._gather(piece, hidden)
        if not batch.continued:
            return []

        children = [trees.children(last) for last in nodes[:, -1]]
        for row in np.flatnonzero(self._cuts[nodes[:, -1]]):
            last = int(nodes[row, -1])
            self._after[last] = fork(state, upload(np.array([row]), device))
            if mode.cache and self._to_cache[last]:
                mode.cache.keep(self.forest, last, self._after[last])
        parents = [row for row, heads in enumerate(children) for _ in heads]
        return [(state, group) for group in trees.groups(np.concatenate(children), parents)]

    def _gather(self, nodes: Indices, hidden: Tensor) -> None:
        """Set aside the states that are read, since the head does best on many at once."""
        nodes, places = np.unique(nodes, return_index=True)
        new = np.flatnonzero(~self.done[nodes])
        read = new[self._reads_of(nodes[new])[0]]
        if len(read):
            states = hidden.flatten(0, 1)[upload(places[read], hidden.device)]
            self._unread.append((nodes[read], states))
        self.done[nodes] = True

    def _read_unread(self) -> None:
        if self._unread:
            nodes, states = zip(*self._unread, strict=True)
            _, reads, rows = self._reads_of(np.concatenate(nodes))
            self._store(reads, self._read(self._mode.backbone, torch.cat(states), reads, rows))
            self._unread.clear()
