"""The shared mode: a forest goes through the model in passes of a fixed token budget."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.attention import Kernel, KeyValue, Pass, upload
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.cache import Lease, PrefixCache
from prefixscore._engine.forest import Forest, build_forest
from prefixscore._engine.paths import Indices, Path, PathScores, Stats, Tokens

_log = logging.getLogger(__name__)
_NO_NODES: Indices = np.empty(0, np.int64)

Reader = Callable[[Tensor, Indices, Indices], None]
"""Takes hidden states, the reads that they serve, and each read's row among those states."""


@dataclass
class SharedMode:
    backbone: Backbone
    kernel: type[Kernel]
    budget: int
    stats: Stats
    cache: PrefixCache | None = None

    def log_probs(self, paths: Sequence[Path]) -> list[PathScores]:
        run = ScoringRun(self, paths)
        run.score(np.arange(len(run.forest)))
        return run.finish()

    def last_hidden(self, sequences: Sequence[Tokens]) -> Tensor:
        run = Run(self, build_forest(sequences, [len(tokens) - 1 for tokens in sequences]))
        found: list[tuple[Indices, Tensor]] = []

        def collect(states: Tensor, reads: Indices, rows: Indices) -> None:
            found.append((reads, states[upload(rows, states.device)]))

        run.compute(np.arange(len(run.forest)), collect)
        order = np.argsort(np.concatenate([reads for reads, _ in found]))
        hidden = torch.cat([states for _, states in found]).float().cpu()[order]
        run.close(sound=bool(hidden.isfinite().all()))
        return hidden


class Run:
    """One forest's way through the model. Between passes it holds only what later nodes see."""

    def __init__(self, mode: SharedMode, forest: Forest) -> None:
        self.mode, self.forest = mode, forest
        self.held_nodes = _NO_NODES
        self.held: list[KeyValue] = []
        self._lease = Lease(mode.cache, forest) if mode.cache else None
        self._hits = self._lease.hits if self._lease else _NO_NODES
        self.done = np.zeros(len(forest), bool)
        self.done[self._hits] = True
        self._read_order = np.argsort(forest.reads, kind="stable")
        self._sorted_reads = forest.reads[self._read_order]

    def compute(self, nodes: Indices, reader: Reader, later: Indices = _NO_NODES) -> None:
        """Compute the sorted `nodes`, whose ancestors are among them or done.

        `later` lists, sorted, the nodes that a further call may ask for.
        """
        nodes = nodes[~self.done[nodes]]
        while len(nodes):
            passes = -(-len(nodes) // self.mode.budget)
            size = -(-len(nodes) // passes)  # even passes, since a short last one is inefficient
            try:
                self._run_pass(nodes[:size], reader, nodes[size:], later)
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not _is_out_of_memory(error):
                    raise
                self.mode.budget = size // 2
                _log.warning("Out of memory; going on with %d tokens a pass.", self.mode.budget)
            else:
                nodes = nodes[size:]

    def close(self, *, sound: bool) -> None:
        """Offer the prompts to later calls, unless a non-finite value may have spoiled them."""
        self.mode.stats.cached_tokens += len(self._hits)
        if self._lease and sound:
            self._lease.commit()

    def _run_pass(self, nodes: Indices, reader: Reader, *pending: Indices) -> None:
        forest, backbone, lease = self.forest, self.mode.backbone, self._lease
        device = backbone.device
        cached = self._hits[forest.seen_by(self._hits, nodes)]
        keys = np.concatenate([cached, self.held_nodes, nodes])
        needed = np.any([forest.seen_by(keys, queries) for queries in pending], axis=0)
        needed[: len(cached)] = False  # the cache goes on holding those
        keep = np.flatnonzero(needed)

        reads = self._reads_of(nodes)
        read_nodes, rows = np.unique(forest.reads[reads], return_inverse=True)

        earlier = [lease.load(cached, device)] if lease and len(cached) else []
        if len(self.held_nodes):
            earlier.append(iter(self.held))
        forest_pass = Pass(
            self.mode.kernel(forest, nodes, keys, device),
            earlier,
            upload(keep, device),
            lease.storer(nodes, device) if lease else None,
            upload(np.searchsorted(nodes, read_nodes), device),
        )
        tokens, depths = upload(np.stack([forest.token[nodes], forest.depth[nodes]]), device)
        states = backbone.run_pass(tokens, depths, forest_pass)
        if len(reads):
            reader(states, reads, rows)

        # Nothing above changed the run, so a pass that fails can be tried again.
        self.held_nodes, self.held = keys[keep], forest_pass.kept
        self.done[nodes] = True
        self.mode.stats.computed_tokens += len(nodes)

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
        self._results = torch.zeros(2, len(self._targets), device=mode.backbone.device)

    def score(self, nodes: Indices, later: Indices = _NO_NODES) -> None:
        self.compute(nodes, self._read, later)

    def log_probs(self) -> np.ndarray:
        """A value for each read; 0 where its node is not done."""
        return self._results[0].cpu().numpy().astype(np.float64)

    def finish(self) -> list[PathScores]:
        log_probs, greedy = self.log_probs(), self._results[1].cpu().numpy() > 0
        self.close(sound=bool(np.isfinite(log_probs).all()))
        offsets = self.forest.offsets.tolist()
        spans = map(slice, offsets, offsets[1:])
        return [PathScores(log_probs[span], greedy[span]) for span in spans]

    def _read(self, states: Tensor, reads: Indices, rows: Indices) -> None:
        results = self.mode.backbone.read(states, rows, self._targets[reads])
        self._results.index_copy_(1, upload(reads, states.device), results)


def _is_out_of_memory(error: Exception) -> bool:
    # The CPU's allocator raises a plain RuntimeError.
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in ("can't allocate memory", "out of memory")
    )
