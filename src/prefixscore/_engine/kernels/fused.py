"""The GPU's kernel: one Triton launch for a layer's attention, and an output head that never
writes its logits. This file plans and launches; `triton_programs.py` runs on the device."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.kernels.blocks import KEY_BLOCK, QUERY_BLOCK, BlockPlan, earliest_seen
from prefixscore._engine.kernels.head import LinearHead, combine_blocks, in_chunks
from prefixscore._engine.kernels.interface import CannotShareError, Kernel, LayerRule
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

_SMALLEST_SHARED_MEMORY = 99 << 10  # an L4's, which the interpreter on a CPU also gets
_HEAD_ROWS, _PICKS = 4096, 16
_DEEPEST_CHECKED = 1 << 17


@dataclass(frozen=True)
class Tiling:
    """How many queries and keys a program holds at once, and how it overlaps their loads."""

    queries: int
    keys: int
    warps: int
    stages: int


_TILINGS = (  # fastest first
    Tiling(128, 64, 8, 3),
    Tiling(128, 32, 8, 3),
    Tiling(64, 32, 4, 3),
    Tiling(64, 16, 4, 3),
    Tiling(32, 32, 8, 2),
    Tiling(16, 16, 4, 2),
    Tiling(16, 16, 4, 1),
)
_HEAD_TILING = Tiling(128, 128, 8, 3)


class FusedKernel(Kernel):
    name = "fused"

    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None:
        self._plan = BlockPlan(forest, queries, keys, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        visits = self._plan.under(rule.predicate)
        (count, heads, width), value_width = query.shape, value.shape[-1]
        tiling = choose_tiling(
            max(width, value_width), query.element_size(), _shared_memory(query.device)
        )
        output = query.new_empty(count, heads, value_width)
        sinks = _no_sinks(heads, query.device) if rule.sinks is None else rule.sinks.float()
        _launch(
            "attend",
            (-(-count // tiling.queries) * heads,),
            *(tensor.to(query.dtype).contiguous() for tensor in (query, key, value)),
            output,
            sinks,
            *self._plan.columns,
            visits.earliest,
            visits.edges,
            visits.blocks,
            count,
            len(key),
            heads,
            key.shape[1],
            float(rule.scale),
            float(rule.softcap or 0),
            WIDTH=width,
            VALUE_WIDTH=value_width,
            PADDED_WIDTH=_padded(width),
            PADDED_VALUE_WIDTH=_padded(value_width),
            CAPPED=rule.softcap is not None,
            QUERIES=tiling.queries,
            KEYS=tiling.keys,
            QUERY_BLOCK=QUERY_BLOCK,
            KEY_BLOCK=KEY_BLOCK,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return output

    @staticmethod
    def check(rule: LayerRule, device: torch.device) -> None:
        """The program knows only masks by which a query sees all keys from some depth on."""
        depths = torch.from_numpy(np.geomspace(1, _DEEPEST_CHECKED, 32).astype(int)).to(device)
        keys, zero = torch.arange(_DEEPEST_CHECKED + 1, device=device), depths.new_zeros(())
        behind = keys <= depths[:, None]
        window = behind & (keys >= earliest_seen(rule.predicate, depths, _DEEPEST_CHECKED)[:, None])
        if not torch.equal(window, behind & rule.predicate(zero, zero, depths[:, None], keys)):
            raise CannotShareError("its attention mask is not one window of keys for each query")

    @staticmethod
    def read(head: LinearHead, states: Tensor, rows: Indices, targets: Indices) -> Tensor:
        parts = in_chunks(states, rows, targets, _HEAD_ROWS)
        return torch.cat([_read(head, *part) for part in parts])


@cache
def choose_tiling(width: int, element_bytes: int, shared_memory: int) -> Tiling:
    row_bytes = _padded(width) * element_bytes
    for tiling in _TILINGS:
        tiles = (tiling.queries + 2 * tiling.keys * tiling.stages) * row_bytes
        weights = tiling.queries * tiling.keys * element_bytes
        # Without tensor cores, float32 needs far more registers, and spills them on large tiles.
        in_registers = tiling.queries * row_bytes <= (32 << 10 if element_bytes < 4 else 16 << 10)
        if tiles + weights + 2048 <= shared_memory and in_registers:
            return tiling
    raise CannotShareError(f"heads of width {width} do not fit in this GPU's shared memory")


def _read(head: LinearHead, states: Tensor, rows: Indices, targets: Indices) -> Tensor:
    states = states.to(head.weight.dtype).contiguous()
    (count, hidden), vocabulary = states.shape, len(head.weight)
    row, target = upload(rows, states.device), upload(targets, states.device)
    operands = states, head.weight.contiguous(), head.weight if head.bias is None else head.bias
    shaping = hidden, float(head.scale), float(head.cap or 0)
    switches = {"BIASED": head.bias is not None, "CAPPED": head.cap is not None}

    tiling = _HEAD_TILING
    grid = -(-count // tiling.queries), -(-vocabulary // tiling.keys)
    peaks, sums = (states.new_empty(grid[1], count, dtype=torch.float32) for _ in range(2))
    tops = states.new_empty(grid[1], count, dtype=torch.int32)
    _launch(
        "reduce_logits",
        grid,
        *(*operands, peaks, sums, tops, count, vocabulary, *shaping),
        **switches,
        ROWS=tiling.queries,
        TOKENS=tiling.keys,
        STEP=128 // states.element_size(),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    picked = states.new_empty(len(rows), dtype=torch.float32)
    _launch(
        "pick_logits",
        (-(-len(rows) // _PICKS),),
        *(*operands, row, target, picked, len(rows), *shaping),
        **switches,
        PICKS=_PICKS,
        STEP=128,
    )
    peak, best_tile, log_sum = combine_blocks(peaks, sums)
    # The two programs add in different orders, so a certain token could round to just above 0.
    log_probs = (picked - peak[row] - log_sum[row]).clamp(max=0)
    return torch.stack([log_probs, (tops.gather(0, best_tile[None])[0, row] == target).float()], 1)


def _launch(program: str, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    from prefixscore._engine.kernels import triton_programs

    with torch.cuda.device_of(arguments[0]):
        getattr(triton_programs, program)[grid](*arguments, **constants)


def _padded(width: int) -> int:
    return max(16, 1 << (width - 1).bit_length())


@cache
def _no_sinks(heads: int, device: torch.device) -> Tensor:
    return torch.full((heads,), -1e30, dtype=torch.float32, device=device)


@cache
def _shared_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return _SMALLEST_SHARED_MEMORY
    from triton.runtime import driver

    return driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
