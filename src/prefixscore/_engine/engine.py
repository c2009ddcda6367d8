"""The engine's front: shared and right, or unshared and right, and it says which."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.choose.ladder import Ladder, Rung
from prefixscore._engine.choose.sight import Trial, reason_not_to_share
from prefixscore._engine.device.transfers import download, upload, without_cudnn_attention
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.vision import Vision
from prefixscore._engine.kernels.interface import CannotShareError
from prefixscore._engine.packed.mode import PackedMode
from prefixscore._engine.run import SharedMode
from prefixscore._engine.search import search
from prefixscore._engine.trie.fans import (
    TOKENS_THAT_REPAY_COMPILING,
    BranchScores,
    Compile,
    Contest,
    Fan,
    Method,
    Stats,
    Taps,
)
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.trie.reads import Reads
from prefixscore._engine.unpacked.pictured import OwnForward
from prefixscore._engine.unpacked.plain import OneByOne, PaddedBatches
from prefixscore._errors import UsageError, first_line

_log = logging.getLogger(__name__)
_SEARCHES_AT_ONCE = 2  # each holds keys and values while it waits for the device


class Engine:
    """Shares the prefixes of fans wherever that is exact.

    Threads take turns to queue their passes. They build forests and wait for results side by side.
    """

    load_vision: Callable[[], tuple[Any, Trial]]
    """Gives the vision-language model around the backbone. Its owner sets it."""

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
        self._vision: Vision | None = None
        self._why_blind: str | None = None
        self._searches = threading.Semaphore(_SEARCHES_AT_ONCE)
        with self._turn():
            self._ladder = ladder = Ladder(backbone, stats, budget, cache_bytes, may_copy=may_copy)
            rung = ladder.highest_rung() if share else ladder.plain_rung("sharing is turned off")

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
    def shared(self) -> SharedMode | None:
        return self._rung.shared

    @property
    def gives_log_probs(self) -> bool:
        return self.backbone.head is not None

    @property
    def parameters(self) -> int:
        model = self._vision.model if self._vision else self.backbone.model
        return sum(weight.numel() for weight in model.parameters())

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

    def see(self) -> Vision:
        """Load the vision tower, and find out how paths with images run. Any such path does so."""
        with self._turn():
            if self._why_blind:
                raise UsageError(self._why_blind)
            if not self._vision:
                try:
                    model, trial = self.load_vision()
                    vision = Vision(model, self.backbone, self.stats)
                    fault = reason_not_to_share(vision, self.shared, trial)
                except UsageError as error:  # so that a server does not load it for each request
                    self._why_blind = str(error)
                    raise
                self._share_images(vision, fault)
                self._vision = vision
            return self._vision

    def score(self, entries: Sequence[Fan | Contest], top: int = 0) -> BranchScores:
        """The scores of every branch's tokens. A value that is not finite is the model's own.

        In a contest, a branch that cannot be among the best may be left unfinished.
        """
        fans = [entry.fan if isinstance(entry, Contest) else entry for entry in entries]
        reads = Reads(fans, top, width=2 + 2 * top)
        self._fill_until_finite(reads, entries)
        return reads.scores()

    def last_hidden(self, fans: Sequence[Fan]) -> Tensor:
        """[paths, hidden], float32 on the CPU: the final state at each path's last token."""
        reads = Reads(fans, top=None, width=self.hidden_size)
        self._fill_until_finite(reads, fans)
        return torch.from_numpy(reads.values)

    def layer_states(self, fans: Sequence[Fan], taps: Taps) -> Tensor:
        """[tokens, layers, hidden], float32 on the CPU, for every token of every branch.

        The layers are those of `taps`, and then the final state.
        """
        reads = Reads(fans, top=None, width=(len(taps) + 1) * self.hidden_size, taps=taps)
        self._fill_until_finite(reads, fans)
        return torch.from_numpy(reads.values).unflatten(1, (len(taps) + 1, -1))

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

    def _fill_until_finite(self, reads: Reads, entries: Sequence[Fan | Contest]) -> None:
        if not self._vision and any(fan.pictures for fan in reads.fans):
            self.see()
        self._compile_if_due()
        rung, path_tokens = self._rung, sum(fan.path_tokens for fan in reads.fans)
        with self._counting:
            self.stats.path_tokens += path_tokens
        self._fill(reads, rung, dict(enumerate(entries)))
        if not (spoiled := reads.spoiled()):
            return
        for mode in filter(None, (rung.shared, rung.beyond)):
            with self._turn():  # a call that met the NaN in the cache meanwhile also ends up here
                mode.forget()
        for retry in rung.retries():
            try:
                self._fill(reads, retry, {number: reads.fans[number] for number in spoiled})
            except Exception as error:  # no room for a layer in float32, or code needs its dtype
                if not retry.wide:
                    raise
                _log.info("Rows cannot be computed again in float32: %s.", first_line(error))
            if not (spoiled := reads.spoiled()):
                return

    def _fill(self, reads: Reads, rung: Rung, entries: dict[int, Fan | Contest]) -> None:
        """Compute these entries, which are numbered as the fans of `reads` are."""
        short, long = dict[int, Fan | Contest](), dict[int, Fan | Contest]()
        shares_images, pictured = bool(getattr(rung.shared, "vision", None)), []
        for number, entry in entries.items():
            fan = reads.fans[number]
            fits = fan.longest - (not fan.last_is_fed) <= self._ladder.longest_packed
            if fan.pictures and not (fits and shares_images):
                pictured.append(number)
            else:
                (short if fits else long)[number] = entry
        unshared = []
        for mode, some in ((rung.shared, short), (rung.beyond, long)):
            if mode:
                try:
                    self._fill_shared(reads, mode, some, wide=rung.wide)
                except CannotShareError:  # an image may be larger than a window, unlike the probe's
                    if not (own := [number for number in some if reads.fans[number].pictures]):
                        raise
                    pictured += own
                    texts = {n: entry for n, entry in some.items() if not reads.fans[n].pictures}
                    self._fill_shared(reads, mode, texts, wide=rung.wide)
            else:
                unshared += list(some)
        if unshared:
            self._fill_unshared(reads, rung.plain, unshared, wide=rung.wide)
        if pictured:
            self._fill_unshared(reads, OwnForward(self.see()), pictured, wide=rung.wide)

    def _fill_unshared(
        self, reads: Reads, mode: OneByOne | OwnForward, numbers: list[int], *, wide: bool
    ) -> None:
        with self._turn(wide=wide):
            queued = mode.read([reads.fans[number] for number in numbers], reads.top, reads.taps)
        reads.fill(numbers, queued().numpy())

    def _fill_shared(
        self, reads: Reads, mode: SharedMode, entries: dict[int, Fan | Contest], *, wide: bool
    ) -> None:
        contests = {n: entry for n, entry in entries.items() if isinstance(entry, Contest)}
        if contests:
            with self._searches:
                search(mode, contests, reads, self._turn)
        if together := [number for number in entries if number not in contests]:
            forest = scoring_forest([reads.fans[n] for n in together], reads.top, reads.taps)
            with self._turn(wide=wide):
                queued = mode.start(forest).whole()
            reads.fill(together, queued().numpy())

    def _share_images(self, vision: Vision, fault: str | None) -> None:
        if not fault and isinstance(self.shared, PackedMode):
            self.shared.vision = vision
        elif self.shared:
            _log.warning("This model's images cannot be shared, so they run slower: %s.", fault)
            reason = f"{self.method.reason}; paths with images run alone, since {fault}"
            self._rung = replace(self._rung, method=replace(self.method, reason=reason))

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
