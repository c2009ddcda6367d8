"""The portable attention kernel: a few queries at a time, over only the keys that they see."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.kernels.interface import Kernel, LayerRule, Predicate
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

_MOST_STACKED = 512  # rows of a tile's mask, which is repeated for each head in a stack


class TiledKernel(Kernel):
    name = "tiled"

    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None:
        depths = forest.depth[queries]
        # A tile wastes work on its own siblings, which matters less the longer the paths are.
        size = 64 if device.type == "cpu" and depths.mean() < 512 else 256
        # The last column is the padding: the first key again, but seen by no query.
        columns = np.zeros((4, len(keys) + 1), np.int64)
        columns[:, :-1] = np.arange(len(keys)), *forest.viewers(keys, queries), forest.depth[keys]
        rows = upload(np.stack([np.arange(len(queries)), depths]), device)
        self._tiles = [
            _Tile(rows, slice(start, start + size), columns)
            for start in range(0, len(queries), size)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return torch.cat([tile.attend(query, key, value, rule) for tile in self._tiles])


class _Tile:
    def __init__(self, queries: Tensor, rows: slice, columns: np.ndarray) -> None:
        _, first, stop, _ = columns
        seen = np.flatnonzero(np.maximum(first, rows.start) < np.minimum(stop, rows.stop))
        # Attention is faster on whole vectors of keys.
        seen = np.concatenate([seen, np.full(-len(seen) % 16, -1)])
        self._rows, self._queries = rows, queries
        self._keys = upload(columns.take(seen, 1), queries.device)
        self._biases: dict[tuple[Predicate, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        query = query[self._rows].transpose(0, 1)
        key = key.index_select(0, self._keys[0]).transpose(0, 1)
        value = value.index_select(0, self._keys[0]).transpose(0, 1)
        if rule.softcap is not None or rule.sinks is not None:
            bias = self._bias(rule.predicate, query.dtype)
            return _explicit_attention(query, key, value, bias, rule).transpose(0, 1)
        # The heads that share keys are a quarter faster as one longer run of queries.
        heads, rows, width = query.shape
        stack = heads // len(key) if rows * heads // len(key) <= _MOST_STACKED else 1
        output = F.scaled_dot_product_attention(
            query.reshape(1, heads // stack, -1, width),
            key[None],
            value[None],
            self._bias(rule.predicate, query.dtype, stack),
            scale=rule.scale,
            enable_gqa=True,
        )
        return output.reshape(heads, rows, -1).transpose(0, 1)

    def _bias(self, predicate: Predicate, dtype: torch.dtype, stack: int = 1) -> Tensor:
        if (predicate, stack) not in self._biases:
            row, query_depth = self._queries[:, self._rows, None]
            _, first, stop, key_depth = self._keys[:, None, :]
            zero = row.new_zeros(())
            seen = (first <= row) & (row < stop)
            seen &= predicate(zero, zero, query_depth, key_depth)
            bias = torch.where(seen, 0.0, -torch.inf).to(dtype)
            self._biases[predicate, stack] = bias.repeat(stack, 1)
        return self._biases[predicate, stack]


def _explicit_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rule: LayerRule
) -> Tensor:
    """Attention with a soft cap or sinks, which the fused call cannot express."""
    grouped = query.unflatten(0, (len(key), -1))
    scores = (grouped @ key[:, None].mT).float() * rule.scale
    if rule.softcap is not None:
        scores = torch.tanh(scores / rule.softcap) * rule.softcap
    scores = scores + bias
    total = scores.logsumexp(-1, keepdim=True)
    if rule.sinks is not None:
        total = torch.logaddexp(total, rule.sinks.float().view(len(key), -1, 1, 1))
    return ((scores - total).exp().to(value.dtype) @ value[:, None]).flatten(0, 1)
