"""The engine's front: shared and right, or unshared and right, and it says which."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.choose.ladder import Ladder
from prefixscore._engine.device.transfers import download, upload, without_cudnn_attention
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.packed.mode import PackedMode
from prefixscore._engine.retries import Way, retries
from prefixscore._engine.run import Sharing
from prefixscore._engine.search import search
from prefixscore._engine.trie.fans import (
    TOKENS_THAT_REPAY_COMPILING,
    BranchScores,
    Compile,
    Contest,
    Fan,
    Method,
    Stats,
    branch_counts,
)
from prefixscore._engine.trie.forest import scoring_forest, state_forest
from prefixscore._engine.trie.ragged import Flags, offsets_of
from prefixscore._engine.unpacked.plain import PaddedBatches

_SEARCHES_AT_ONCE = 2  # each holds keys and values while it waits for the device


class Engine:
    """Shares the prefixes of fans wherever that is exact.

    Threads take turns to queue their passes. They build forests and wait for results side by side.
    """

    def __init__(
        self,
        backbone: Backbone,
        stats: Stats,
        *,
        share: bool,
        budget: int | None,
        cache_bytes: int | None,
        compile: Compile = "off",
        may_copy: bool = True,
    ) -> None:
        self.backbone, self.stats = backbone, stats
        self._lock, self._counting = threading.Lock(), threading.Lock()
        self._searches = threading.Semaphore(_SEARCHES_AT_ONCE)
        with self._turn():
            self._ladder = ladder = Ladder(backbone, stats, budget, cache_bytes, may_copy=may_copy)
            rung = ladder.highest_rung() if share else ladder.plain_rung("sharing is turned off")
        self._longest_shared = ladder.longest_shared if rung.shared else 0

        self._compiles_at = float("inf")
        if not isinstance(rung.shared, PackedMode):
            reason = "only the layers of a forest can be"
        elif compile == "off":
            reason = "--compile is off"
        elif compile == "auto" and backbone.device.type != "cuda":
            reason = "a CPU gains little by it; --compile on does it all the same"
        else:
            reason = "there has been too little work to repay it"
            self._compiles_at = TOKENS_THAT_REPAY_COMPILING if compile == "auto" else 0
        self._rung = replace(rung, method=replace(rung.method, eager_reason=reason))
        self._compile_if_due()

    @property
    def method(self) -> Method:
        return self._rung.method

    @property
    def shared(self) -> Sharing | None:
        return self._rung.shared

    @property
    def gives_log_probs(self) -> bool:
        return self.backbone.head is not None

    @cached_property
    def parameters(self) -> int:
        return sum(weight.numel() for weight in self.backbone.model.parameters())

    @property
    def hidden_size(self) -> int:
        return self.backbone.config.hidden_size

    @property
    def pass_tokens(self) -> int:
        """How many tokens it does best to be given at once, or 0 if that makes no difference."""
        if self.shared:
            return self.shared.budget.ceiling
        plain = self._rung.plain
        return plain.budget.ceiling if isinstance(plain, PaddedBatches) else 0

    def score(self, entries: Sequence[Fan | Contest], top: int = 0) -> BranchScores:
        """The scores of every branch's tokens. A value that is not finite is the model's own.

        In a contest, a branch that cannot be among the best may be left unfinished.
        """
        fans = [entry.fan if isinstance(entry, Contest) else entry for entry in entries]
        scores, counts = BranchScores.blank(fans, top), branch_counts(fans)
        is_contest = np.array([isinstance(entry, Contest) for entry in entries], bool)

        def fill(chosen: Flags, found: BranchScores) -> None:
            scores.fill(np.flatnonzero(np.repeat(chosen, counts)), found)

        def compute(way: Way, wanted: Flags) -> Flags:
            shared = wanted & self._shares(fans) & bool(way.shared)
            searched = shared & is_contest & way.searches
            if way.shared and searched.any():
                contests = [e for e in compress(entries, searched) if isinstance(e, Contest)]
                with self._searches:
                    fill(searched, search(way.shared, contests, top, self._turn))
            if (unshared := wanted & ~shared).any():
                with self._turn(wide=way.wide):
                    found = way.plain.score(list(compress(fans, unshared)), top)
                fill(unshared, found())
            if way.shared and (together := shared & ~searched).any():
                forest = scoring_forest(list(compress(fans, together)), top)
                with self._turn(wide=way.wide):
                    values = (run := way.shared.start(forest)).whole()
                fill(together, run.scores(values()))
            return np.isfinite(scores.totals())

        self._until_finite(fans, compute)
        return scores

    def last_hidden(self, fans: Sequence[Fan]) -> Tensor:
        """[paths, hidden], float32 on the CPU: the final state at each path's last token."""
        states, counts = torch.empty(0, self.hidden_size, dtype=torch.float32), branch_counts(fans)

        def fill(chosen: Flags, found: Tensor) -> None:
            if not len(states):  # some models project their last state to another width
                states.resize_(counts.sum(), found.shape[1]).zero_()
            states[torch.from_numpy(np.repeat(chosen, counts))] = found

        def compute(way: Way, wanted: Flags) -> Flags:
            shared = wanted & self._shares(fans) & bool(way.shared)
            if (unshared := wanted & ~shared).any():
                with self._turn(wide=way.wide):
                    found = way.plain.last_hidden(list(compress(fans, unshared)))
                fill(unshared, found())
            if way.shared and shared.any():
                forest = state_forest(list(compress(fans, shared)))
                with self._turn(wide=way.wide):
                    found = way.shared.start(forest).whole()
                fill(shared, found())
            return states.isfinite().all(1).numpy()

        self._until_finite(fans, compute)
        return states

    def last_logits(self, fans: Sequence[Fan], tokens: list[int]) -> np.ndarray:
        """[paths, tokens]: the logits of those tokens after each path."""
        backbone, states = self.backbone, self.last_hidden(fans)
        # Only a state that was computed again in float32 can be this large.
        overflows = bool(states.nan_to_num(0, 0, 0).abs().max() > torch.finfo(backbone.dtype).max)
        with self._turn(wide=overflows):
            pieces = upload(states.numpy(), backbone.device).split(128)
            chosen = upload(np.array(tokens), backbone.device)
            found = download(torch.cat([backbone.logits(piece)[:, chosen] for piece in pieces]))
        return found().double().numpy()

    def _until_finite(self, fans: Sequence[Fan], compute: Callable[[Way, Flags], Flags]) -> None:
        """`compute` runs some of the fans in one way, and says which paths of all are finite."""
        self._compile_if_due()
        path_tokens = sum(fan.path_tokens for fan in fans)
        firsts, rung = offsets_of(branch_counts(fans))[:-1], self._rung
        with self._counting:
            self.stats.path_tokens += path_tokens

        def spoiled_after(way: Way, wanted: Flags) -> Flags:
            return ~np.logical_and.reduceat(compute(way, wanted), firsts)

        spoiled = spoiled_after(
            Way(rung.shared, rung.plain, searches=True), np.ones(len(fans), bool)
        )
        if spoiled.any() and rung.shared:
            with self._turn():  # a call that met the NaN in the cache meanwhile also ends up here
                rung.shared.forget()
        for way in retries(rung) if spoiled.any() else ():
            with way.attempt():
                if not (spoiled := spoiled_after(way, spoiled)).any():
                    return

    def _compile_if_due(self) -> None:
        if self.stats.computed_tokens >= self._compiles_at:
            with self._turn():
                if self.stats.computed_tokens >= self._compiles_at:  # unless another thread has
                    self._compiles_at, self._rung = float("inf"), self._ladder.compiled(self._rung)

    @contextmanager
    def _turn(self, *, wide: bool = False) -> Iterator[None]:
        widening = InFloat32() if wide else nullcontext()
        with self._lock, torch.inference_mode(), without_cudnn_attention(), widening:
            yield

    def _shares(self, fans: Sequence[Fan]) -> Flags:
        return np.array(
            [f.longest - (not f.last_is_fed) <= self._longest_shared for f in fans], bool
        )
