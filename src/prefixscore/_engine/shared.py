"""The shared mode: a forest goes through the model in passes of a fixed token budget."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.attention import Kernel, Pass, Relay, upload
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.cache import Lease, PrefixCache
from prefixscore._engine.forest import Forest, build_forest
from prefixscore._engine.lanes import Lanes, Step, run_in_turn
from prefixscore._engine.paths import Indices, Path, PathScores, Stats, Tokens

_log = logging.getLogger(__name__)
_NO_NODES: Indices = np.empty(0, np.int64)
_MOST_HELD_IN_LANES = 2048  # tokens; every lane has its own copy of their keys and values


@dataclass
class SharedMode:
    backbone: Backbone
    kernel: type[Kernel]
    budget: int
    """The most tokens in the model at once, over all lanes."""
    stats: Stats
    cache: PrefixCache | None = None
    lanes: Lanes | None = None
    fewest_in_a_lane: int = 256
    """With fewer tokens for each, the cores do better on one pass together."""

    def log_probs(self, paths: Sequence[Path]) -> list[PathScores]:
        run = ScoringRun(self, paths)
        run.compute(np.arange(len(run.forest)))
        return run.finish()

    def last_hidden(self, sequences: Sequence[Tokens]) -> Tensor:
        run = Run(self, build_forest(sequences, [len(tokens) - 1 for tokens in sequences]))
        run.compute(np.arange(len(run.forest)))
        hidden = run.values()
        run.close(sound=bool(hidden.isfinite().all()))
        return hidden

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
        self.held_nodes, self.held = _NO_NODES, Relay()
        self._lease = Lease(mode.cache, forest) if mode.cache else None
        self._hits = self._lease.hits if self._lease else _NO_NODES
        self.done = np.zeros(len(forest), bool)
        self.done[self._hits] = True
        self._read_order = np.argsort(forest.reads, kind="stable")
        self._sorted_reads = forest.reads[self._read_order]
        self._values = torch.empty(0)

    def compute(self, nodes: Indices, later: Indices = _NO_NODES) -> None:
        """Compute the sorted `nodes`, whose ancestors are among them or done.

        `later` lists, sorted, the nodes that a further call may ask for.
        """
        mode = self.mode
        while len(nodes := nodes[~self.done[nodes]]):
            rounds = -(-len(nodes) // mode.budget)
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
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not _is_out_of_memory(error):
                    raise
                mode.budget = size // 2
                _log.warning("Out of memory; going on with %d tokens a pass.", mode.budget)

    def values(self) -> Tensor:
        """A row for each read, float32 on the CPU; zeros where its node is not done."""
        return self._values.float().cpu()

    def close(self, *, sound: bool) -> None:
        """Offer the prompts to later calls, unless a non-finite value may have spoiled them."""
        self.mode.stats.cached_tokens += len(self._hits)
        if self._lease and sound:
            self._lease.commit()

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

        reads = self._reads_of(nodes)
        read_nodes, rows = np.unique(forest.reads[reads], return_inverse=True)

        earlier = [lease.load(cached, device)] if lease and len(cached) else []
        if len(held_nodes):
            earlier.append(iter(held))
        forest_pass = Pass(
            self.mode.kernel(forest, nodes, keys, device),
            earlier,
            upload(keep, device),
            lease.storer(nodes, device) if lease else None,
            upload(np.searchsorted(nodes, read_nodes), device),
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

    def _reads_of(self, nodes: Indices) -> Indices:
        low, high = np.searchsorted(self._sorted_reads, [nodes[0], nodes[-1] + 1])
        return self._read_order[low:high][np.isin(self._sorted_reads[low:high], nodes)]


class ScoringRun(Run):
    """A run that reads the log-probability of each path's scored tokens."""

    def __init__(self, mode: SharedMode, paths: Sequence[Path]) -> None:
        # A token is scored by the node before it, so a path's last token is never fed.
        fed = [path.tokens[:-1] for path in paths]
        super().__init__(mode, build_forest(fed, [path.start - 1 for path in paths]))
        self._targets = np.concatenate([path.tokens[path.start :] for path in paths], dtype=int)

    def log_probs(self) -> np.ndarray:
        """A value for each read; 0 where its node is not done."""
        return self.values()[:, 0].numpy().astype(np.float64)

    def finish(self) -> list[PathScores]:
        log_probs, greedy = self.log_probs(), self.values()[:, 1].numpy() > 0
        self.close(sound=bool(np.isfinite(log_probs).all()))
        offsets = self.forest.offsets.tolist()
        spans = map(slice, offsets, offsets[1:])
        return [PathScores(log_probs[span], greedy[span]) for span in spans]

    def _read(self, backbone: Backbone, states: Tensor, reads: Indices, rows: Indices) -> Tensor:
        return backbone.read(states, rows, self._targets[reads])


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("can't allocate memory", "out of memory")
    )
