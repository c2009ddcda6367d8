"""The forest mode: a forest is packed into one sequence, and runs in passes of a fixed budget."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.cpu.lanes import Lanes, Step, run_in_turn
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.attention import KeyValue, Pass
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.compiled import CompiledLayers
from prefixscore._engine.hf.recurrence import Memory, Recurrence
from prefixscore._engine.hf.relay import Relay
from prefixscore._engine.hf.vision import Vision
from prefixscore._engine.kernels.interface import Kernel
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.packed.cache import Lease, PrefixCache
from prefixscore._engine.packed.pictures import ForestPictures
from prefixscore._engine.run import Run, SharedMode
from prefixscore._engine.trie.fans import Fan, Stats
from prefixscore._engine.trie.forest import Forest, scoring_forest
from prefixscore._engine.trie.lineage import NOTHING_CARRIED, plan_handover
from prefixscore._engine.trie.ragged import NO_INDICES, Flags, Indices

_MOST_HELD_IN_LANES = 2048  # tokens; every lane has its own copy of their keys and values


class Layouts(NamedTuple):
    """Empty tensors, shaped as each layer makes them."""

    attention: list[KeyValue]
    recurrent: list[Memory]
    """The states and inputs of convolutions and scans."""


@dataclass
class PackedMode(SharedMode):
    """Its budget counts the tokens in all lanes, and what a search holds is counted in tokens."""

    cache: PrefixCache | None = None
    kernel: type[Kernel] = TiledKernel
    lanes: Lanes | None = None
    fewest_in_a_lane: int = 256
    """With fewer tokens for each, the cores do better on one pass together."""
    skips_unread: bool = True
    """Whether nodes that are not read leave out the last layer's MLP."""
    compiled: CompiledLayers | None = None
    chunk: int = 64
    """How many nodes a recurrent layer takes in one step."""
    inputs_in_a_state: int = 32
    """How many nodes' inputs to the recurrent layers take as much memory as one node's states."""
    witness: Callable[[Indices], Callable[..., None]] | None = None
    """Gives the `Recurrence.witness` for a pass over these nodes."""
    vision: Vision | None = None
    """Once it has been found right for images too."""

    def forget(self) -> None:
        super().forget()
        if self.vision:
            self.vision.forget()

    def start(self, forest: Forest) -> "PackedRun":
        return PackedRun(self, forest)

    def held_for(self, fan: Fan, beside: Iterable[Fan]) -> int:
        return fan.new_stem(beside)

    def for_float32(self) -> "PackedMode":
        budget = Budget(-(-self.budget.tokens // 2))
        return replace(self._bare(budget), stats=self.stats, kernel=TiledKernel)

    def compile(self) -> CompiledLayers:
        """Compile the layers for this thread and for the lanes, by running a pass in each."""
        self.compiled = CompiledLayers()
        side_by_side = self.lanes.count if self.lanes else 1
        with self.compiled.warming_up(self.budget.ceiling // side_by_side) as tokens:
            nodes, zeros = np.arange(tokens), np.zeros(tokens, np.int64)
            reads, offsets = nodes[::2], np.array([0, len(nodes[::2])])
            roots = Forest(zeros, zeros, nodes + 1, zeros - 1, reads, offsets, NO_INDICES, top=None)
            run = replace(self, cache=None).start(roots)
            list(run_in_turn(run.plan(nodes, 1), self.backbone))
            if self.lanes:
                list(self.lanes.run(run.plan(nodes, 1)))
        return self.compiled

    def layouts(self) -> Layouts:
        """It takes a pass over two tokens to find them."""
        fans = [Fan.to_last(np.zeros(2, np.int32))]
        run = self._bare(Budget(2)).start(scoring_forest(fans, top=None))
        run.compute(np.arange(2))
        return Layouts(run.held.layers, run.recurrence.kept.layers if run.recurrence else [])

    def lanes_for(self, tokens: int, held: int) -> Lanes | None:
        """The lanes, if they suit `tokens` at once with `held` more carried between passes."""
        # The caller may have changed torch's thread count since the lanes were opened.
        if not self.lanes or self.lanes.threads != torch.get_num_threads():
            return None
        busy = tokens >= self.lanes.count * self.fewest_in_a_lane
        return self.lanes if busy and held <= _MOST_HELD_IN_LANES else None

    def _bare(self, budget: Budget) -> "PackedMode":
        return replace(self, budget=budget, stats=Stats(), cache=None, lanes=None, compiled=None)


class PackedRun(Run):
    """Between passes it holds only the keys, values and recurrent states that later nodes need."""

    def __init__(self, mode: PackedMode, forest: Forest) -> None:
        super().__init__(forest)
        self.mode = mode
        self.held_nodes, self.held = NO_INDICES, Relay[KeyValue]()
        self.recurrence: Recurrence | None = None
        """The last pass's, for what it has kept."""
        self._lease = Lease(mode.cache, forest) if mode.cache else None
        self._hits = self._lease.hits if self._lease else NO_INDICES
        self.done[self._hits] = True
        self._pictures = None
        if mode.vision and forest.pictures:
            self._pictures = ForestPictures(mode.vision, forest)
            if not mode.cache:  # then nothing outlives a call
                mode.vision.forget()

    def compute(self, nodes: Indices, later: Indices = NO_INDICES) -> None:
        mode = self.mode
        while len(nodes := nodes[~self.done[nodes]]):
            rounds = -(-len(nodes) // mode.budget.tokens)
            held = max(len(self.held_nodes), self.forest.depth[nodes].max())
            if lanes := mode.lanes_for(len(nodes) // rounds, held):
                finished = lanes.run(self.plan(nodes, rounds * lanes.count, later))
            else:
                finished = run_in_turn(self.plan(nodes, rounds, later), mode.backbone)
            mode.budget.attempt(partial(self._accept_all, finished), -(-len(nodes) // rounds))

    def can_pause_after(self, nodes: Indices) -> bool:
        return len(self.held_nodes) + len(nodes) <= self.mode.most_held

    def close(self) -> None:
        self.held, self.recurrence = Relay(), None
        self.mode.stats.cached_tokens += len(self._hits)
        if self._lease:
            self._lease.commit()

    def plan(self, nodes: Indices, passes: int, later: Indices = NO_INDICES) -> Iterator[Step]:
        held_nodes, held, recurrence = self.held_nodes, self.held, self.recurrence
        last_child = self._last_children(nodes, later) if self.mode.backbone.mixers else None
        split: Any = self._pictures.split if self._pictures else np.array_split
        for own in split(nodes, passes):  # even, since a short last pass is inefficient
            nodes = nodes[len(own) :]
            if last_child is not None:
                recurrence = self._recurrence(own, recurrence, last_child > own[-1])
            step = self._step(own, held_nodes, held, recurrence, pending=(nodes, later))
            held_nodes, held = step.kept_nodes, step.forest_pass.kept
            yield step

    def _last_children(self, nodes: Indices, later: Indices) -> Indices:
        """For every node, its last child among `nodes`. One for a later call counts as last."""
        forest, last = self.forest, np.full(len(self.forest) + 1, -1)
        np.maximum.at(last, forest.parent[nodes], nodes)
        deferred = forest.seen_by(np.arange(len(forest)), later) & ~self.done
        deferred[nodes] = False
        last[forest.parent[deferred]] = len(forest)
        return last[:-1]

    def _recurrence(
        self, nodes: Indices, before: Recurrence | None, continued: Flags
    ) -> Recurrence:
        mode, lease = self.mode, self._lease and self._lease.states
        device = mode.backbone.device
        held = before.carried if before else NOTHING_CARRIED
        cached = lease.continued_by(np.append(held.inputs, nodes)) if lease else NO_INDICES
        to_cache = lease.wanted_of(nodes) if lease else NO_INDICES
        handover = plan_handover(
            self.forest,
            nodes,
            held,
            cached=cached,
            to_cache=to_cache,
            continued=continued,
            run=mode.inputs_in_a_state,
        )
        recurrence = Recurrence(
            handover,
            mode.chunk,
            device,
            cached=lease.load(cached, device) if lease and len(cached) else None,
            held=iter(before.kept) if before and len(held.states) + len(held.inputs) else None,
            store=lease.storer(to_cache, device) if lease and len(to_cache) else None,
        )
        recurrence.witness = mode.witness(nodes) if mode.witness else None
        return recurrence

    def _step(
        self,
        nodes: Indices,
        held_nodes: Indices,
        held: Relay[KeyValue],
        recurrence: Recurrence | None,
        pending: Sequence[Indices],
    ) -> Step:
        mode, forest, lease = self.mode, self.forest, self._lease
        device = mode.backbone.device
        cached = self._hits[forest.seen_by(self._hits, nodes)]
        keys = np.concatenate([cached, held_nodes, nodes])
        needed = np.any([forest.seen_by(keys, queries) for queries in pending], axis=0)
        needed[: len(cached)] = False  # the cache goes on holding those
        keep = np.flatnonzero(needed)

        read_rows, reads, rows = self._reads_of(nodes)
        earlier = [lease.load(cached, device)] if lease and len(cached) else []
        if len(held_nodes):
            earlier.append(iter(held))
        if self._pictures:
            kernel, pasted = self._pictures.for_pass(mode.kernel, nodes, keys)
        else:
            kernel, pasted = mode.kernel(forest, nodes, keys, device), None
        forest_pass = Pass(
            kernel,
            earlier,
            upload(keep, device),
            lease.storer(nodes, device) if lease else None,
            upload(read_rows, device),
            recurrence,
        )
        tokens, depths = upload(np.stack([forest.token[nodes], forest.depth[nodes]]), device)

        def forward(backbone: Backbone) -> Tensor | None:
            with backbone.tapped(forest.taps):
                states = backbone.run_pass(
                    tokens,
                    depths,
                    forest_pass,
                    skip=mode.skips_unread,
                    compiled=mode.compiled,
                    pasted=pasted,
                )
            return self._read(backbone, states, reads, rows, mode.kernel) if len(reads) else None

        return Step(nodes, keys[keep], reads, forest_pass, forward)

    def _accept_all(self, finished: Generator[Step, None, None]) -> None:
        with closing(finished):
            for step in finished:
                self._accept(step)
                if self.mode.budget.passed():
                    break  # the rest is planned again, in larger passes

    def _accept(self, step: Step) -> None:
        if step.values is not None:
            self._store(step.reads, step.values)
        self.held_nodes, self.held = step.kept_nodes, step.forest_pass.kept
        self.recurrence = step.forest_pass.recurrence
        self.done[step.nodes] = True
        self.mode.stats.computed_tokens += len(step.nodes)
