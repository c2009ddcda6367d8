"""The engine's front: shared and right, or unshared and right, and it says which."""

import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.allocator import keep_freed_memory
from prefixscore._engine.attention import Kernel
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.cache import PrefixCache
from prefixscore._engine.forest import scoring_forest, state_forest
from prefixscore._engine.fused import FusedKernel
from prefixscore._engine.lanes import Lanes, open_lanes
from prefixscore._engine.memory import Budget, plan_memory
from prefixscore._engine.paths import BranchScores, Contest, Fan, Method, Stats, branch_counts
from prefixscore._engine.plain import PlainMode
from prefixscore._engine.probe import Probe
from prefixscore._engine.ragged import Flags, Indices, offsets_of
from prefixscore._engine.rules import length_limit, reason_not_to_share
from prefixscore._engine.search import search
from prefixscore._engine.shared import SharedMode
from prefixscore._engine.tiled import TiledKernel
from prefixscore._errors import UsageError

_log = logging.getLogger(__name__)


class Engine:
    """Runs fans in the shared mode wherever that is exact.

    Threads take turns to queue their passes. They build forests and wait for results side by side.
    """

    @torch.inference_mode()
    def __init__(
        self,
        backbone: Backbone,
        stats: Stats,
        *,
        share: bool,
        budget: int | None,
        cache_bytes: int | None,
    ) -> None:
        self.backbone, self.stats = backbone, stats
        self._lock = threading.Lock()
        if backbone.device.type == "cpu":
            keep_freed_memory()
        self._plain = PlainMode(backbone, stats)
        self._limit = length_limit(backbone)
        self._longest_shared = self._limit.tokens if self._limit else 1 << 62
        self.shared: SharedMode | None = None

        probe = Probe(backbone, min(self._longest_shared, backbone.context or 1 << 62))
        if probe.looks_ahead():
            name = type(backbone.model).__name__
            raise UsageError(f"{name} is not a causal language model: it sees later tokens")
        reason = reason_not_to_share(backbone) if share else "sharing is turned off"
        fallback = None
        for kernel, lanes in () if reason else _ways_to_share(backbone):
            reason = probe.failure(kernel, lanes)
            if reason is None:
                self.shared = self._share(probe, kernel, lanes, budget, cache_bytes)
                break
            if kernel is FusedKernel:
                fallback = f"the fused kernel cannot be used, so the model runs slower: {reason}"
            _log.info("The %s kernel fails%s: %s.", kernel.name, " in lanes" * bool(lanes), reason)
        if self.shared:
            self.method = Method("shared", self._why_shared(), self.shared.kernel.name, fallback)
            if fallback:
                _log.warning("%s%s.", fallback[0].upper(), fallback[1:])
        else:
            self.method = Method("plain", reason)
            if share:
                _log.warning(
                    "This model's prefixes cannot be shared, so it runs slower: %s.", reason
                )

    @property
    def gives_log_probs(self) -> bool:
        return self.backbone.head is not None

    @property
    def hidden_size(self) -> int:
        return self.backbone.config.hidden_size

    @property
    def pass_tokens(self) -> int:
        """How many tokens it does best to be given at once, or 0 if that makes no difference."""
        return self.shared.budget.ceiling if self.shared else 0

    def score(self, entries: Sequence[Fan | Contest]) -> BranchScores:
        """The scores of every branch's tokens. A value that is not finite is the model's own.

        In a contest, a branch that cannot be among the best may be left unfinished.
        """
        fans = [entry.fan if isinstance(entry, Contest) else entry for entry in entries]
        scores, counts = BranchScores.blank(fans), branch_counts(fans)
        shared = np.array([self._shares(fan) for fan in fans], bool)
        searched = shared & np.array([isinstance(entry, Contest) for entry in entries], bool)
        together = shared & ~searched
        forest = scoring_forest(list(compress(fans, together))) if together.any() else None
        path_tokens = sum(fan.path_tokens for fan in fans)

        def fill(chosen: Flags, found: BranchScores) -> None:
            scores.fill(np.flatnonzero(np.repeat(chosen, counts)), found)

        with self._turn():
            self.stats.path_tokens += path_tokens
            if self.shared and searched.any():
                contests = [e for e in compress(entries, searched) if isinstance(e, Contest)]
                fill(searched, search(self.shared, contests))
            queued = self.shared.score(forest) if self.shared and forest else None
        if queued:
            fill(together, queued())
        if (alone := ~shared | self._spoiled(np.isfinite(scores.totals()), counts)).any():
            with self._turn():
                fill(alone, self._plain.score(list(compress(fans, alone))))
        return scores

    def last_hidden(self, fans: Sequence[Fan]) -> Tensor:
        """[paths, hidden], float32 on the CPU: the final state at each path's last token."""
        counts, shared = branch_counts(fans), np.array([self._shares(fan) for fan in fans], bool)
        forest = state_forest(list(compress(fans, shared))) if shared.any() else None
        states = torch.empty(0, self.hidden_size)

        def fill(chosen: Flags, found: Tensor) -> None:
            if not len(states):  # some models project their last state to another width
                states.resize_(counts.sum(), found.shape[1]).zero_()
            states[torch.from_numpy(np.repeat(chosen, counts))] = found

        with self._turn():
            self.stats.path_tokens += sum(fan.path_tokens for fan in fans)
            queued = self.shared.last_hidden(forest) if self.shared and forest else None
        alone = ~shared
        if queued:
            fill(shared, queued())
            alone |= self._spoiled(states.isfinite().all(1).numpy(), counts)
        if alone.any():
            with self._turn():
                found = self._plain.last_hidden(list(compress(fans, alone)))
            fill(alone, found)
        return states

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, torch.inference_mode():
            yield

    def _spoiled(self, finite: Flags, counts: Indices) -> Flags:
        """The fans that must run again alone, since a NaN passes through masks to its neighbours.

        It may have reached the cache too. A call that met it there meanwhile also ends up here.
        """
        spoiled = ~np.logical_and.reduceat(finite, offsets_of(counts)[:-1])
        if spoiled.any() and self.shared and self.shared.cache:
            with self._turn():
                self.shared.cache.clear()
        return spoiled

    def _shares(self, fan: Fan) -> bool:
        return self.shared is not None and (not self._limit or fan.longest <= self._limit.tokens)

    def _share(
        self,
        probe: Probe,
        kernel: type[Kernel],
        lanes: Lanes | None,
        budget: int | None,
        cache_bytes: int | None,
    ) -> SharedMode:
        backbone, layout = self.backbone, probe.layout(kernel)
        plan = plan_memory(
            backbone.device,
            layout,
            backbone.activation_bytes,
            usual_tokens=_usual_budget(backbone.device, lanes),
            pass_tokens=budget,
            cache_bytes=cache_bytes,
        )
        cache = PrefixCache(plan.cache_bytes, layout) if plan.cache_bytes else None
        tokens = Budget(min(plan.pass_tokens, self._longest_shared))
        return SharedMode(backbone, kernel, tokens, self.stats, cache, lanes, plan.held_tokens)

    def _why_shared(self) -> str:
        passed = "a test forest matches separate forwards"
        if not self._limit:
            return passed
        return f"{passed}; paths over {self._limit.tokens} tokens run alone ({self._limit.reason})"


def _ways_to_share(backbone: Backbone) -> Iterator[tuple[type[Kernel], Lanes | None]]:
    """What is worth trying, fastest first."""
    if backbone.device.type == "cuda":
        yield FusedKernel, None
    if lanes := open_lanes(backbone):
        yield TiledKernel, lanes
    yield TiledKernel, None


def _usual_budget(device: torch.device, lanes: Lanes | None) -> int:
    if lanes:
        return 512 * lanes.count
    return 1024 if device.type == "cpu" else 16384
