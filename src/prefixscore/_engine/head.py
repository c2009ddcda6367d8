"""From hidden states to log-probabilities, without ever holding tokens x vocabulary."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.attention import upload
from prefixscore._engine.paths import Indices

Logits = Callable[[Tensor], Iterable[Tensor]]
"""Gives the logits of some rows, as consecutive blocks of the vocabulary."""


def read_targets(
    states: Tensor, rows: Indices, targets: Indices, logits: Logits, chunk: int
) -> Tensor:
    """[len(rows), 2]: each target's log-probability after its row, and 1 where it is the top token.

    `rows` is sorted and indexes `states`, which go through `logits` about `chunk` at a time.
    """
    results, first = [], 0
    for piece in states.chunk(-(-len(states) // chunk)):
        low, high = np.searchsorted(rows, [first, first + len(piece)])
        results.append(
            _reduce(logits(piece), rows[low:high] - first, targets[low:high], piece.device)
        )
        first += len(piece)
    return torch.cat(results)


def _reduce(
    blocks: Iterable[Tensor], rows: Indices, targets: Indices, device: torch.device
) -> Tensor:
    peaks, sums, first = [], [], 0
    picked = torch.full((len(rows),), torch.nan, device=device)
    leads = torch.full((len(rows),), -1, device=device)  # the target's block, if it is top there
    for number, block in enumerate(blocks):
        block = block.float()
        if len(here := np.flatnonzero((first <= targets) & (targets < first + block.shape[1]))):
            # Finding where a maximum lies is slow, so only rows with a target here are searched.
            searched, among = np.unique(rows[here], return_inverse=True)
            reads, row, column = upload(np.stack([here, among, targets[here] - first]), device)
            own = block.index_select(0, upload(searched, device))
            picked.index_copy_(0, reads, own[row, column])
            leads.index_copy_(0, reads, torch.where(own.argmax(1)[row] == column, number, -1))
        peaks.append(block.amax(1))
        sums.append(block.sub_(peaks[-1][:, None]).exp_().sum(1))
        first += block.shape[1]
    block_peaks, row = torch.stack(peaks), upload(rows, device)
    peak, best_block = block_peaks.max(0)  # a tie goes to the first token, as in greedy decoding
    log_sum = (torch.stack(sums) * (block_peaks - peak).exp()).sum(0).log()
    return torch.stack([picked - peak[row] - log_sum[row], (best_block[row] == leads).float()], 1)


def linear_logits(head: torch.nn.Linear, states: Tensor) -> Iterator[Tensor]:
    # On a CPU, narrow blocks are reduced while they are still in its cache.
    width = 2048 if states.device.type == "cpu" else 65536
    for first in range(0, head.out_features, width):
        block = slice(first, first + width)
        yield F.linear(states, head.weight[block], None if head.bias is None else head.bias[block])
