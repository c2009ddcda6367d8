"""The shared mode: a forest goes through the model in passes of a fixed token budget."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.attention import Kernel, Pass, Relay, download, upload
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.cache import Lease, PrefixCache
from prefixscore._engine.forest import Forest
from prefixscore._engine.lanes import Lanes, Step, run_in_turn
from prefixscore._engine.memory import Budget, is_out_of_memory
from prefixscore._engine.paths import BranchScores, Stats
from prefixscore._engine.ragged import NO_INDICES, Indices, spans

_MOST_HELD_IN_LANES = 2048  # tokens; every lane has its own copy of their keys and values


@dataclass
class SharedMode:
    backbone: Backbone
    kernel: type[Kernel]
    budget: Budget
    """The most tokens in the model at once, over all lanes."""
    stats: Stats
    cache: PrefixCache | None = None
    lanes: Lanes | None = None
    most_held: int = 0
    """The most tokens whose keys and values a search may hold."""
    fewest_in_a_lane: int = 256
    """With fewer tokens for each, the cores do better on one pass together."""

    def score(self, forest: Forest) -> Callable[[], BranchScores]:
        """Queue all the passes. The function waits for the device, which may be given more."""
        run = ScoringRun(self, forest)
        run.compute(np.arange(len(forest)))
        values = run.close()
        return lambda: run.scores(values())

    def last_hidden(self, forest: Forest) -> Callable[[], Tensor]:
        run = Run(self, forest)
        run.compute(np.arange(len(forest)))
        return run.close()

    def lanes_for(self, tokens: int, held: int) -> Lanes | None:
        """The lanes, if they suit `tokens` at once with `held` more carried between passes."""
        # The caller may have changed torch's thread count since the lanes were opened.
        if not self.lanes or self.lanes.count != torch.get_num_threads():
            return None
        busy = tokens >= self.lanes.count * self.fewest_in_a_lane
        return self.lanes if busy and held <= _MOST_HELD_IN_LANES else None


class Run:
    """One forest's way through the model. Between passes it holds only what later nodes see."""

    def __init__(self, mode: SharedMode, forest: Forest) -> None:
        self.mode, self.forest = mode, forest
        self.held_nodes, self.held = NO_INDICES, Relay()
        self._lease = Lease(mode.cache, forest) if mode.cache else None
        self._hits = self._lease.hits if self._lease else NO_INDICES
        self.done = np.zeros(len(forest), bool)
        self.done[self._hits] = True
        self._values = torch.empty(0)

    def compute(self, nodes: Indices, later: Indices = NO_INDICES) -> None:
        """Compute the sorted `nodes`, whose ancestors are among them or done.

        `later` lists, sorted, the nodes that a further call may ask for.
        """
        mode = self.mode
        while len(nodes := nodes[~self.done[nodes]]):
            rounds = -(-len(nodes) // mode.budget.tokens)
            size = -(-len(nodes) // rounds)
            held = max(len(self.held_nodes), self.forest.depth[nodes].max())
            if lanes := mode.lanes_for(len(nodes) // rounds, held):
                finished = lanes.run(self._plan(nodes, rounds * lanes.count, later))
            else:
                finished = run_in_turn(self._plan(nodes, rounds, later), mode.backbone)
            try:
                with closing(finished):
                    for step in finished:
                        self._accept(step)
                        if mode.budget.passed():
                            break  # the rest is planned again, in larger passes
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
                mode.budget.ran_out(size)

    def values(self) -> Callable[[], Tensor]:
        """Gives a row for each read, float32 on the CPU; zeros where its node is not done."""
        return download(self._values.float())

    def close(self) -> Callable[[], Tensor]:
        """Offer the prompts to later calls, and give `values`."""
        values = self.values()
        self.held = Relay()
        self.mode.stats.cached_tokens += len(self._hits)
        if self._lease:
            self._lease.commit()
        return values

    def _read(self, backbone: Backbone, states: Tensor, reads: Indices, rows: Indices) -> Tensor:
        """A value for each of `reads`, whose hidden states are `states[rows]`."""
        return states[upload(rows, states.device)]

    def _plan(self, nodes: Indices, passes: int, later: Indices) -> Iterator[Step]:
        held_nodes, held = self.held_nodes, self.held
        for own in np.array_split(nodes, passes):  # even, since a short last pass is inefficient
            nodes = nodes[len(own) :]
            step = self._step(own, held_nodes, held, pending=(nodes, later))
            held_nodes, held = step.kept_nodes, step.forest_pass.kept
            yield step

    def _step(
        self, nodes: Indices, held_nodes: Indices, held: Relay, pending: Sequence[Indices]
    ) -> Step:
        forest, lease, device = self.forest, self._lease, self.mode.backbone.device
        cached = self._hits[forest.seen_by(self._hits, nodes)]
        keys = np.concatenate([cached, held_nodes, nodes])
        needed = np.any([forest.seen_by(keys, queries) for queries in pending], axis=0)
        needed[: len(cached)] = False  # the cache goes on holding those
        keep = np.flatnonzero(needed)

        order, offsets = forest.reads_by_node
        counts = offsets[nodes + 1] - offsets[nodes]
        reads = order[spans(offsets[nodes], counts)]
        read_rows = np.flatnonzero(counts)
        rows = np.repeat(np.arange(len(read_rows)), counts[read_rows])

        earlier = [lease.load(cached, device)] if lease and len(cached) else []
        if len(held_nodes):
            earlier.append(iter(held))
        forest_pass = Pass(
            self.mode.kernel(forest, nodes, keys, device),
            earlier,
            upload(keep, device),
            lease.storer(nodes, device) if lease else None,
            upload(read_rows, device),
        )
        tokens, depths = upload(np.stack([forest.token[nodes], forest.depth[nodes]]), device)

        def forward(backbone: Backbone) -> Tensor | None:
            states = backbone.run_pass(tokens, depths, forest_pass)
            return self._read(backbone, states, reads, rows) if len(reads) else None

        return Step(nodes, keys[keep], reads, forest_pass, forward)

    def _accept(self, step: Step) -> None:
        if (values := step.values) is not None:
            if not len(self._values):
                self._values = values.new_zeros(len(self.forest.reads), values.shape[1])
            self._values.index_copy_(0, upload(step.reads, values.device), values)
        self.held_nodes, self.held = step.kept_nodes, step.forest_pass.kept
        self.done[step.nodes] = True
        self.mode.stats.computed_tokens += len(step.nodes)


class ScoringRun(Run):
    """A run that reads the log-probability of each of the forest's targets."""

    def scores(self, values: Tensor) -> BranchScores:
        log_probs, greedy = values.numpy().T
        offsets = self.forest.offsets
        finished = self.done[self.forest.reads[offsets[1:] - 1]]
        return BranchScores(np.diff(offsets), log_probs.astype(np.float64), greedy > 0, finished)

    def _read(self, backbone: Backbone, states: Tensor, reads: Indices, rows: Indices) -> Tensor:
        return backbone.read(self.mode.kernel, states, rows, self.forest.targets[reads])
