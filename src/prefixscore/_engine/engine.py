"""The engine's front: shared and right, or unshared and right, and it says which."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.backbone import Backbone
from prefixscore._engine.forest import scoring_forest, state_forest
from prefixscore._engine.ladder import Ladder
from prefixscore._engine.paths import BranchScores, Contest, Fan, Stats, branch_counts
from prefixscore._engine.plain import OneByOne, PaddedBatches
from prefixscore._engine.ragged import Flags, Indices, offsets_of
from prefixscore._engine.search import search


class Engine:
    """Shares the prefixes of fans wherever that is exact.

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
        may_copy: bool = True,
    ) -> None:
        self.backbone, self.stats = backbone, stats
        self._lock = threading.Lock()
        ladder = Ladder(backbone, stats, budget, cache_bytes, may_copy=may_copy)
        rung = ladder.highest_rung() if share else ladder.plain_rung("sharing is turned off")
        self.method, self.shared, self._plain = rung.method, rung.shared, rung.plain
        self._longest_shared = ladder.longest_shared if rung.shared else 0
        self._alone = OneByOne(backbone, stats)

    @property
    def gives_log_probs(self) -> bool:
        return self.backbone.head is not None

    @property
    def hidden_size(self) -> int:
        return self.backbone.config.hidden_size

    @property
    def pass_tokens(self) -> int:
        """How many tokens it does best to be given at once, or 0 if that makes no difference."""
        if self.shared:
            return self.shared.budget.ceiling
        return self._plain.budget.ceiling if isinstance(self._plain, PaddedBatches) else 0

    def score(self, entries: Sequence[Fan | Contest], top: int = 0) -> BranchScores:
        """The scores of every branch's tokens. A value that is not finite is the model's own.

        In a contest, a branch that cannot be among the best may be left unfinished.
        """
        fans = [entry.fan if isinstance(entry, Contest) else entry for entry in entries]
        scores, counts, shared = (
            BranchScores.blank(fans, top),
            branch_counts(fans),
            self._shares(fans),
        )
        searched = shared & np.array([isinstance(entry, Contest) for entry in entries], bool)
        together = shared & ~searched
        forest = scoring_forest(list(compress(fans, together)), top) if together.any() else None
        path_tokens = sum(fan.path_tokens for fan in fans)

        def fill(chosen: Flags, found: BranchScores) -> None:
            scores.fill(np.flatnonzero(np.repeat(chosen, counts)), found)

        with self._turn():
            self.stats.path_tokens += path_tokens
            if self.shared and searched.any():
                contests = [e for e in compress(entries, searched) if isinstance(e, Contest)]
                fill(searched, search(self.shared, contests, top))
            if not shared.all():
                fill(~shared, self._plain.score(list(compress(fans, ~shared)), top))
            run = self.shared.start(forest) if self.shared and forest else None
            queued = run.whole() if run else None
        if run and queued:
            fill(together, run.scores(queued()))
        if (spoiled := self._spoiled(np.isfinite(scores.totals()), counts)).any():
            with self._turn():
                fill(spoiled, self._alone.score(list(compress(fans, spoiled)), top))
        return scores

    def last_hidden(self, fans: Sequence[Fan]) -> Tensor:
        """[paths, hidden], float32 on the CPU: the final state at each path's last token."""
        counts, shared = branch_counts(fans), self._shares(fans)
        forest = state_forest(list(compress(fans, shared))) if shared.any() else None
        states = torch.empty(0, self.hidden_size)

        def fill(chosen: Flags, found: Tensor) -> None:
            if not len(states):  # some models project their last state to another width
                states.resize_(counts.sum(), found.shape[1]).zero_()
            states[torch.from_numpy(np.repeat(chosen, counts))] = found

        with self._turn():
            self.stats.path_tokens += sum(fan.path_tokens for fan in fans)
            unshared = list(compress(fans, ~shared))
            plain = self._plain.last_hidden(unshared) if unshared else None
            queued = self.shared.start(forest).whole() if self.shared and forest else None
        if plain is not None:
            fill(~shared, plain)
        if queued:
            fill(shared, queued())
        if (spoiled := self._spoiled(states.isfinite().all(1).numpy(), counts)).any():
            with self._turn():
                found = self._alone.last_hidden(list(compress(fans, spoiled)))
            fill(spoiled, found)
        return states

    def last_logits(self, fans: Sequence[Fan], tokens: list[int]) -> np.ndarray:
        """[paths, tokens]: the logits of those tokens after each path."""
        backbone, states = self.backbone, self.last_hidden(fans)
        with self._turn():
            pieces = states.to(backbone.device).split(128)
            return torch.cat([backbone.logits(p)[:, tokens] for p in pieces]).double().cpu().numpy()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock, torch.inference_mode():
            yield

    def _spoiled(self, finite: Flags, counts: Indices) -> Flags:
        """The fans that must run again alone, since a NaN passes through masks to its neighbours.

        It may have reached the cache too. A call that met it there meanwhile also ends up here.
        """
        spoiled = ~np.logical_and.reduceat(finite, offsets_of(counts)[:-1])
        if spoiled.any() and self.shared:
            with self._turn():
                self.shared.forget()
        return spoiled

    def _shares(self, fans: Sequence[Fan]) -> Flags:
        return np.array(
            [f.longest - (not f.last_is_fed) <= self._longest_shared for f in fans], bool
        )
