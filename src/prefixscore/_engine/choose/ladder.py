"""Choosing how a model runs. The rungs are a forest, forks, padded batches, and path by path."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from prefixscore._engine.choose.probe import Probe
from prefixscore._engine.choose.rules import (
    is_recurrent,
    length_limit,
    reason_not_to_pack,
    rounds_activations,
)
from prefixscore._engine.cpu.allocator import keep_freed_memory
from prefixscore._engine.cpu.lanes import Lanes, open_lanes
from prefixscore._engine.device.memory import Budget, MemoryPlan, plan_memory
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.recurrence import input_bytes, state_bytes
from prefixscore._engine.kernels.fused import FusedKernel
from prefixscore._engine.kernels.interface import Kernel
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.packed.cache import PrefixCache, bytes_per_token
from prefixscore._engine.packed.mode import PackedMode
from prefixscore._engine.packed.states import StatePool
from prefixscore._engine.run import SharedMode
from prefixscore._engine.trie.fans import Method, Stats
from prefixscore._engine.unpacked.forked import ForkedMode
from prefixscore._engine.unpacked.plain import OneByOne, PaddedBatches
from prefixscore._engine.unpacked.plan import Costs
from prefixscore._engine.unpacked.states import StateCache, StateSize
from prefixscore._errors import UsageError

_log = logging.getLogger(__name__)
_TOKENS_FOR_A_STATE, _MOST_FOR_STATES = 32, 0.75  # how a hybrid's prefix cache is divided
_COPIES_IN_A_SCAN = 6  # of a layer's inputs: gathered, widened, and the states between chunks


@dataclass(frozen=True)
class Rung:
    method: Method
    shared: SharedMode | None
    plain: OneByOne
    """For the paths that are not shared."""
    wide: bool = False
    """Whether it computes in float32, whatever the weights are in."""
    beyond: SharedMode | None = None
    """For the paths that are too long for `shared`, if those can be shared at all."""

    def retries(self) -> Iterator["Rung"]:
        """What to try with the rows whose results are not finite.

        A NaN passes through attention masks to its neighbours, so most such rows are sound alone.
        In float16 the first of them has usually overflowed, and is sound in float32.
        """
        alone = OneByOne(self.plain.backbone, self.plain.stats)
        if alone.backbone.dtype == torch.float16:
            if self.shared:
                yield Rung(self.method, self.shared.for_float32(), alone, wide=True)
            yield Rung(self.method, None, alone, wide=True)
        yield Rung(self.method, None, alone)


class Ladder:
    """`budget` and `cache_bytes` are the user's, or None. Lanes need to copy the modules."""

    def __init__(
        self,
        backbone: Backbone,
        stats: Stats,
        budget: int | None,
        cache_bytes: int | None,
        *,
        may_copy: bool,
    ) -> None:
        self._backbone, self._stats, self._may_copy = backbone, stats, may_copy
        self._budget, self._cache_bytes = budget, cache_bytes
        self._on_cpu = backbone.device.type == "cpu"
        if self._on_cpu:
            keep_freed_memory(256 << 20)
        self._limit = length_limit(backbone)
        self.longest_packed = self._limit.tokens if self._limit else 1 << 62
        self._longest_shared = (
            1 << 62 if self._limit and self._limit.can_fork else self.longest_packed
        )
        self._probe = Probe(backbone, min(self.longest_packed, backbone.context or 1 << 62))
        rounds = rounds_activations(backbone)
        # A short probe may meet no value that rounds the other way. Half precision allows for it.
        self._only_alone = rounds and backbone.dtype == torch.float32
        if not rounds and self._probe.looks_ahead():
            name = type(backbone.model).__name__
            raise UsageError(f"{name} is not a causal language model: it sees later tokens")

    def highest_rung(self) -> Rung:
        if self._only_alone:
            return self._unshared("its quantised activations depend on the batch")
        fault, fallback = reason_not_to_pack(self._backbone), None
        for mode in () if fault else self._ways_to_pack():
            if not (fault := self._probe.packing_fault(mode)):
                fallback = None if mode.kernel is FusedKernel else fallback
                if fallback:
                    _log.warning("%s%s.", fallback[0].upper(), fallback[1:])
                return self._forest(mode, fallback)
            if mode.kernel is FusedKernel:
                fallback = f"the fused kernel cannot be used, so the model runs slower: {fault}"
            _log.info("The %s kernel fails: %s.", mode.kernel.name, fault)
        if not (forking_fault := self._probe.forking_fault()):
            forks, method = self._forked(), Method("shared", f"forked, since {fault}")
            if self._limit and self._limit.can_fork:
                return Rung(method, forks, OneByOne(self._backbone, self._stats), beyond=forks)
            return self._sharing(forks, method)
        return self._unshared(f"{fault}, and {forking_fault}")

    def _unshared(self, cause: str) -> Rung:
        _log.warning("This model's prefixes cannot be shared, so it runs slower: %s.", cause)
        return self.plain_rung(cause)

    def plain_rung(self, cause: str) -> Rung:
        plain = self._plain()
        rung = "padded batches" if isinstance(plain, PaddedBatches) else "one path at a time"
        return Rung(Method("plain", f"{rung}, since {cause}"), None, plain)

    def compiled(self, rung: Rung) -> Rung:
        """The forest with compiled layers or, if that fails, as it was."""
        assert isinstance(rung.shared, PackedMode)
        mode, method = replace(rung.shared), rung.method
        if not (fault := self._probe.compiling_fault(mode)):
            method = replace(method, compiled=True, eager_reason=None)
            return replace(rung, method=method, shared=mode)
        fallback = f"the layers cannot be compiled, so the model runs slower: {fault}"
        _log.warning("%s%s.", fallback[0].upper(), fallback[1:])
        fallback = "; ".join(filter(None, [method.fallback, fallback]))
        method = replace(method, fallback=fallback, eager_reason="compiling failed")
        return replace(rung, method=method)

    def _forest(self, mode: PackedMode, fallback: str | None) -> Rung:
        reason = "forest, since a test forest matches separate forwards"
        method, limit = Method("shared", reason, mode.kernel.name, fallback), self._limit
        if not limit or not limit.can_fork or self._probe.forking_fault():
            return self._sharing(self._sized(mode), method)
        reason += f"; paths over {limit.tokens} tokens are forked ({limit.reason})"
        return Rung(
            replace(method, reason=reason),
            self._sized(mode, cache_share=0.5),
            OneByOne(self._backbone, self._stats),
            beyond=self._forked(cache_share=0.5),
        )

    def _sharing(self, mode: SharedMode, method: Method) -> Rung:
        if not (limit := self._limit):
            return Rung(method, mode, OneByOne(self._backbone, self._stats))
        reason = f"{method.reason}; paths over {limit.tokens} tokens run alone ({limit.reason})"
        return Rung(replace(method, reason=reason), mode, self._plain())

    def _ways_to_pack(self) -> Iterator[PackedMode]:
        for kernel, lanes in _kernels(self._backbone, self._may_copy):
            way = PackedMode(self._backbone, Budget(1), self._stats, kernel=kernel, lanes=lanes)
            yield way
            if self._backbone.last_feed_forward:
                yield replace(way, skips_unread=False)

    def _sized(self, mode: PackedMode, cache_share: float = 1) -> PackedMode:
        layout, recurrent = self._probe.layouts
        lanes = mode.lanes.count if mode.lanes else 0
        plan = self._plan(max(bytes_per_token(layout), 1), lanes, input_bytes(recurrent))
        room, states = int(plan.cache_bytes * cache_share), None
        if recurrent:
            each = state_bytes(recurrent)
            share = each / (each + _TOKENS_FOR_A_STATE * bytes_per_token(layout))
            states = StatePool(int(room * min(share, _MOST_FOR_STATES)), recurrent)
            room = room - states.capacity * each if states.capacity else 0
            chunk = 32 if self._on_cpu else 64  # fewer products, or fewer launches
            mode = replace(mode, chunk=chunk, inputs_in_a_state=each // input_bytes(recurrent))
        return replace(
            mode,
            budget=Budget(min(plan.pass_tokens, self._longest_shared)),
            cache=PrefixCache(room, layout, states) if room else None,
            most_held=plan.held_tokens,
        )

    def _forked(self, cache_share: float = 1) -> ForkedMode:
        size = StateSize.of(self._backbone)
        plan = self._plan(max(size.per_token, 1))
        if self._on_cpu:
            keep_freed_memory(2 * plan.batch_bytes)
        return ForkedMode(
            self._backbone,
            Budget(plan.pass_tokens),
            self._stats,
            cache=StateCache(int(plan.cache_bytes * cache_share), size)
            if plan.cache_bytes
            else None,
            most_held=plan.held_bytes,
            costs=self._costs(),
            size=size,
            batch_bytes=plan.batch_bytes,
        )

    def _plain(self) -> OneByOne:
        if self._budget == 1 or self._only_alone or self._probe.padding_fault():
            return OneByOne(self._backbone, self._stats)
        budget = Budget(self._plan(1).pass_tokens)
        return PaddedBatches(
            self._backbone, self._stats, self._costs(), budget, self._longest_shared
        )

    def _plan(self, stored_bytes: int, lanes: int = 0, recurrent: int = 0) -> MemoryPlan:
        in_a_scan = _COPIES_IN_A_SCAN * recurrent // max(1, len(self._backbone.mixers))
        return plan_memory(
            self._backbone.device,
            stored_bytes,
            self._backbone.activation_bytes + in_a_scan,
            usual_tokens=512 * lanes or (1024 if self._on_cpu else 16384),
            pass_tokens=self._budget,
            cache_bytes=self._cache_bytes,
            recurrent=recurrent,
        )

    def _costs(self) -> Costs:
        """Measured on a CPU with a delta-rule hybrid. The GPU's forward is an estimate."""
        forward = 40 if self._on_cpu else 1024
        return Costs(forward, 13 if is_recurrent(self._backbone) else 2, 2)


def _kernels(backbone: Backbone, may_copy: bool) -> Iterator[tuple[type[Kernel], Lanes | None]]:
    """What is worth trying, fastest first."""
    if backbone.device.type == "cuda":
        yield FusedKernel, None
    if may_copy and (lanes := open_lanes(backbone)):
        yield TiledKernel, lanes
    yield TiledKernel, None
