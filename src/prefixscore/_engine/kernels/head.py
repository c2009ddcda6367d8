"""From hidden states to log-probabilities, without ever holding tokens x vocabulary."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.device.widening import HALF
from prefixscore._engine.kernels.products import linear
from prefixscore._engine.trie.ragged import Indices

Logits = Callable[[Tensor], Iterable[Tensor]]
"""Gives the logits of some rows, as consecutive blocks of the vocabulary."""


@dataclass(frozen=True)
class LinearHead:
    """An output layer: a product, then a scale, then perhaps a soft cap."""

    weight: Tensor
    bias: Tensor | None
    scale: float = 1.0
    cap: float | None = None
    columns: Callable[[Tensor, slice], Tensor] | None = None
    """A block of the product, from a layer that keeps its weights in a form of its own."""

    def blocks(self, states: Tensor) -> Iterator[Tensor]:
        """The logits, in float32: in bfloat16, one of size 20 would be rounded by up to 0.06."""
        # On a CPU, narrow blocks are reduced while they are still in its cache.
        on_cpu = states.device.type == "cpu"
        # A GPU multiplies in half precision at its full rate, and still adds up in float32.
        narrow = not on_cpu and self.weight.dtype in HALF
        width = 2048 if on_cpu else 16384
        states = states.to(self.weight.dtype if narrow else torch.float32)
        for first in range(0, len(self.weight), width):
            block = slice(first, first + width)
            bias = None if self.bias is None else self.bias[block].float()
            if self.columns:
                logits = self.columns(states, block)
            elif narrow:
                logits = _in_float32(states, self.weight[block], bias)
            else:
                logits = linear(states, self.weight[block].float(), bias)
            if self.scale != 1:
                logits.mul_(self.scale)
            yield logits if self.cap is None else logits.div_(self.cap).tanh_().mul_(self.cap)

    def logits(self, states: Tensor) -> Tensor:
        return torch.cat(list(self.blocks(states)), -1)

    def read(self, states: Tensor, rows: Indices, targets: Indices, top: int = 0) -> Tensor:
        return read_targets(states, rows, targets, self.blocks, 1024, top)


def _in_float32(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    logits = torch.mm(states.flatten(0, -2), weight.T, out_dtype=torch.float32)
    return (logits if bias is None else logits.add_(bias)).unflatten(0, states.shape[:-1])


def read_targets(
    states: Tensor, rows: Indices, targets: Indices, logits: Logits, chunk: int, top: int = 0
) -> Tensor:
    """[len(rows), 2]: each target's log-probability after its row, and 1 where it is the top token.

    `rows` is sorted and indexes `states`, which go through `logits` about `chunk` at a time.
    With `top`, there follow the log-probabilities of that many likeliest tokens, then their ids.
    """
    parts = in_chunks(states, rows, targets, chunk)
    return torch.cat([_reduce(logits, *part, top) for part in parts])


def in_chunks(
    states: Tensor, rows: Indices, targets: Indices, chunk: int
) -> Iterator[tuple[Tensor, Indices, Indices]]:
    first = 0
    for piece in states.chunk(-(-len(states) // chunk)):
        low, high = np.searchsorted(rows, [first, first + len(piece)])
        yield piece, rows[low:high] - first, targets[low:high]
        first += len(piece)


def combine_blocks(peaks: Tensor, sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From [blocks, rows]: each row's peak, its block, and the log of the sum of exps below it."""
    peak, best_block = peaks.max(0)  # a tie goes to the first token, as in greedy decoding
    return peak, best_block, (sums * (peaks - peak).exp_()).sum(0).log()


def _reduce(logits: Logits, states: Tensor, rows: Indices, targets: Indices, top: int) -> Tensor:
    device = states.device
    peaks, sums, first, likeliest = [], [], 0, []
    picked = torch.full((len(rows),), torch.nan, dtype=torch.float32, device=device)
    leads = torch.full((len(rows),), -1, device=device)  # the target's block, if it is top there
    for number, block in enumerate(logits(states)):
        block = block.float()
        if len(here := np.flatnonzero((first <= targets) & (targets < first + block.shape[1]))):
            # Finding where a maximum lies is slow, so only rows with a target here are searched.
            searched, among = np.unique(rows[here], return_inverse=True)
            reads, row, column = upload(np.stack([here, among, targets[here] - first]), device)
            own = block.index_select(0, upload(searched, device))
            picked.index_copy_(0, reads, own[row, column])
            leads.index_copy_(0, reads, torch.where(own.argmax(1)[row] == column, number, -1))
        if top:
            values, ids = block.topk(min(top, block.shape[1]))
            likeliest.append(torch.stack([values, (ids + first).float()]))  # exact below 2**24
        peaks.append(block.amax(1))
        sums.append(block.sub_(peaks[-1][:, None]).exp_().sum(1))
        first += block.shape[1]
    peak, best_block, log_sum = combine_blocks(torch.stack(peaks), torch.stack(sums))
    row = upload(rows, device)
    own = torch.stack([picked - peak[row] - log_sum[row], (best_block[row] == leads).float()], 1)
    if not top:
        return own
    values, ids = torch.cat(likeliest, 2)
    values, places = values.topk(top)
    return torch.cat(
        [own, (values - peak[:, None] - log_sum[:, None])[row], ids.gather(1, places)[row]], 1
    )
