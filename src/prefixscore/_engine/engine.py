"""The engine's front: shared and right, or unshared and right, and it says which."""

import logging
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.allocator import keep_freed_memory
from prefixscore._engine.attention import Kernel
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.cache import PrefixCache
from prefixscore._engine.lanes import Lanes, open_lanes
from prefixscore._engine.paths import Path, PathScores, Stats, Tokens
from prefixscore._engine.plain import PlainMode
from prefixscore._engine.probe import Probe
from prefixscore._engine.rules import length_limit, reason_not_to_share
from prefixscore._engine.search import Contest, search
from prefixscore._engine.shared import SharedMode
from prefixscore._engine.tiled import TiledKernel
from prefixscore._errors import UsageError

_log = logging.getLogger(__name__)


class Engine:
    """Runs paths in the shared mode wherever that is exact. Threads take turns."""

    @torch.inference_mode()
    def __init__(
        self, backbone: Backbone, stats: Stats, *, share: bool, budget: int | None, cache_bytes: int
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
        for kernel, lanes in () if reason else _ways_to_share(backbone):
            reason = probe.failure(kernel, lanes)
            if reason is None:
                cache = PrefixCache(cache_bytes, probe.layout(kernel)) if cache_bytes else None
                budget = min(budget or _usual_budget(backbone.device, lanes), self._longest_shared)
                self.shared = SharedMode(backbone, kernel, budget, stats, cache, lanes)
                break
            _log.info(
                "%s%s is of no use here: %s.", kernel.__name__, " in lanes" * bool(lanes), reason
            )
        self.reason = reason or self._describe_sharing()
        if share and reason:
            _log.warning("This model's prefixes cannot be shared, so it runs slower: %s.", reason)

    @property
    def mode(self) -> str:
        return "shared" if self.shared else "plain"

    def log_probs(self, paths: Sequence[Path]) -> list[PathScores]:
        """The scores of each path's tokens. A value that is not finite is the model's own."""
        with self._lock, torch.inference_mode():
            self.stats.path_tokens += sum(len(path.tokens) for path in paths)
            together = [path for path in paths if self._shares(path.tokens)]
            found = iter(self.shared.log_probs(together) if self.shared and together else ())
            return [
                self._settle(path, next(found) if self._shares(path.tokens) else None)
                for path in paths
            ]

    def best_log_probs(
        self, rows: Sequence[Sequence[Path]], keep: Sequence[int]
    ) -> list[list[PathScores | None]]:
        """Like `log_probs`, but a path that cannot be among its row's `keep` best may get None."""
        with self._lock, torch.inference_mode():
            self.stats.path_tokens += sum(len(path.tokens) for row in rows for path in row)
            contests = {
                index: Contest(row, keep[index])
                for index, row in enumerate(rows)
                if all(self._shares(path.tokens) for path in row)
            }
            searched = search(self.shared, list(contests.values())) if self.shared else []
            found = dict(zip(contests, searched, strict=True))
            return [
                found[index]
                if index in found and all(s is None or _is_finite(s) for s in found[index])
                else [*self._plain.log_probs(row)]
                for index, row in enumerate(rows)
            ]

    def last_hidden(self, sequences: Sequence[Tokens]) -> Tensor:
        """[len(sequences), hidden], float32 on the CPU: the final state at each last token."""
        with self._lock, torch.inference_mode():
            self.stats.path_tokens += sum(map(len, sequences))
            together = [tokens for tokens in sequences if self._shares(tokens)]
            found = iter(self.shared.last_hidden(together) if self.shared and together else ())
            states = []
            for tokens in sequences:
                state = next(found) if self._shares(tokens) else None
                if state is None or not state.isfinite().all():
                    [state] = self._plain.last_hidden([tokens])
                states.append(state)
        return torch.stack(states) if states else torch.empty(0, self.backbone.config.hidden_size)

    def _shares(self, tokens: Tokens) -> bool:
        return self.shared is not None and len(tokens) <= self._longest_shared

    def _settle(self, path: Path, scores: PathScores | None) -> PathScores:
        # A NaN passes through masks to its neighbours in a pass; alone, it marks only its own path.
        if scores is None or not _is_finite(scores):
            [scores] = self._plain.log_probs([path])
        return scores

    def _describe_sharing(self) -> str:
        passed = "a test forest matches separate forwards"
        if not self._limit:
            return passed
        return f"{passed}; paths over {self._limit.tokens} tokens run alone ({self._limit.reason})"


def _ways_to_share(backbone: Backbone) -> Iterator[tuple[type[Kernel], Lanes | None]]:
    """What is worth trying, fastest first."""
    if backbone.device.type == "cuda":
        from prefixscore._engine.fused import FusedKernel

        yield FusedKernel, None
    if lanes := open_lanes(backbone):
        yield TiledKernel, lanes
    yield TiledKernel, None


def _usual_budget(device: torch.device, lanes: Lanes | None) -> int:
    if lanes:
        return 512 * lanes.count
    return 1024 if device.type == "cpu" else 16384


def _is_finite(scores: PathScores) -> bool:
    return bool(np.isfinite(scores.log_probs).all())
