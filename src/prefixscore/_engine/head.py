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
    """[2, len(rows)]: each target's log-probability after its row, and 1 where it is the top token.

    `rows` is sorted and indexes `states`, which go through `logits` about `chunk` at a time.
    """
    results, first = [], 0
    for piece in states.chunk(-(-len(states) // chunk)):
        low, high = np.searchsorted(rows, [first, first + len(piece)])
        wanted = upload(np.stack([rows[low:high] - first, targets[low:high]]), states.device)
        results.append(_reduce(logits(piece), *wanted))
        first += len(piece)
    return torch.cat(results, dim=1)


def _reduce(blocks: Iterable[Tensor], rows: Tensor, targets: Tensor) -> Tensor:
    peaks, tops, sums, first = [], [], [], 0
    picked = torch.zeros(len(rows), device=rows.device)
    for block in blocks:
        block = block.float()
        columns = (targets - first).clamp_(0, block.shape[1] - 1)
        picked = torch.where(targets >= first, block[rows, columns], picked)
        peak, top = block.max(1)
        peaks.append(peak)
        tops.append(top + first)
        sums.append(block.sub_(peak[:, None]).exp_().sum(1))
        first += block.shape[1]
    block_peaks = torch.stack(peaks)
    peak, best_block = block_peaks.max(0)  # a tie goes to the first token, as in greedy decoding
    top = torch.stack(tops).gather(0, best_block[None])[0]
    log_sum = (torch.stack(sums) * (block_peaks - peak).exp()).sum(0).log()
    return torch.stack([picked - peak[rows] - log_sum[rows], (top[rows] == targets).float()])


def linear_logits(head: torch.nn.Linear, states: Tensor) -> Iterator[Tensor]:
    # On a CPU, narrow blocks are reduced while they are still in its cache.
    width = 2048 if states.device.type == "cpu" else 65536
    for first in range(0, head.out_features, width):
        block = slice(first, first + width)
        yield F.linear(states, head.weight[block], None if head.bias is None else head.bias[block])
