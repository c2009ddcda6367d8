"""Which blocks of keys each block of queries must visit in the fused kernel."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.kernels.interface import Predicate
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

QUERY_BLOCK, KEY_BLOCK = 128, 64
WHOLE, MASKED, UNSEEN = range(3)


@dataclass(frozen=True)
class Visits:
    """The plan for the layers that have one mask rule."""

    earliest: Tensor
    """For each query, the least depth that it sees."""
    edges: Tensor
    """[query blocks, 3]: where the `WHOLE`, `MASKED` and `UNSEEN` ones start in `blocks`."""
    blocks: Tensor
    """[query blocks, key blocks]"""


class BlockPlan:
    """The host works out what the trie hides. The device adds a model's windows, since their rule
    may hold tensors that the host would have to wait for."""

    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None:
        # Padding keys are seen by no query.
        columns = np.zeros((3, -(-len(keys) // KEY_BLOCK) * KEY_BLOCK), np.int32)
        columns[:, : len(keys)] = *forest.viewers(keys, queries), forest.depth[keys]
        self.columns = upload(columns, device)
        """For each key: its first viewer among the queries, the one past its last, its depth."""

        first, stop, depth = columns.reshape(3, -1, KEY_BLOCK)
        starts = np.arange(0, len(queries), QUERY_BLOCK)[:, None]
        ends = np.minimum(starts + QUERY_BLOCK, len(queries))
        seen = (np.where(first < stop, first, len(queries)).min(1) < ends) & (starts < stop.max(1))
        whole = (first.max(1) <= starts) & (ends <= stop.min(1))
        self._kinds = upload(UNSEEN - seen.astype(np.int8) - whole, device)
        self._key_depths = upload(np.stack([depth.min(1), depth.max(1)]), device)
        depths = np.pad(forest.depth[queries], (0, -len(queries) % QUERY_BLOCK), "edge")
        self._depths, self._deepest = upload(depths, device), int(depths.max())
        self._visits: dict[Predicate, Visits] = {}

    def under(self, predicate: Predicate) -> Visits:
        if predicate not in self._visits:
            earliest = earliest_seen(predicate, self._depths, self._deepest)
            least, most = earliest.view(-1, QUERY_BLOCK).aminmax(dim=1, keepdim=True)
            shallowest, deepest = self._key_depths
            by_window = (shallowest < most).to(torch.int8) + (deepest < least)
            kinds = torch.maximum(self._kinds, by_window)
            counts = torch.stack([(kinds < kind).sum(1) for kind in (MASKED, UNSEEN)], 1)
            order = kinds.argsort(dim=1, stable=True)
            self._visits[predicate] = Visits(earliest, F.pad(counts, (1, 0)).int(), order.int())
        return self._visits[predicate]


def earliest_seen(predicate: Predicate, depths: Tensor, deepest: int) -> Tensor:
    """The least depth that a query at each of `depths` sees, by bisection on the model's rule."""
    earliest, zero = depths, depths.new_zeros(())
    for power in reversed(range(deepest.bit_length())):
        tried = (earliest - (1 << power)).clamp(min=0)
        earliest = torch.where(predicate(zero, zero, depths, tried), tried, earliest)
    return earliest.int()
