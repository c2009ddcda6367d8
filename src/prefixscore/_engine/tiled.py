"""The portable attention kernel: a few queries at a time, over only the keys that they see."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.attention import LayerRule, Predicate, upload
from prefixscore._engine.forest import Forest
from prefixscore._engine.paths import Indices


class TiledKernel:
    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None:
        # A tile wastes work on its own siblings, which matters less the longer the paths are.
        size = 64 if device.type == "cpu" and forest.depth[queries].mean() < 512 else 256
        self._tiles = [
            _Tile(forest, queries, slice(start, start + size), keys, device)
            for start in range(0, len(queries), size)
        ]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return torch.cat([tile.attend(query, key, value, rule) for tile in self._tiles])


class _Tile:
    def __init__(
        self, forest: Forest, queries: Indices, rows: slice, keys: Indices, device: torch.device
    ) -> None:
        queries = queries[rows]
        columns = np.flatnonzero(forest.seen_by(keys, queries))
        # Attention is faster on whole vectors of keys. Padding ends at 0, so nothing sees it.
        padding = (0, -len(columns) % 16)
        keys = keys[columns]
        keys = np.pad([keys, forest.depth[keys], forest.end[keys]], [(0, 0), padding])
        self._rows, self._columns = rows, upload(np.pad(columns, padding, "edge"), device)
        self._queries = upload(np.stack([queries, forest.depth[queries]]), device)
        self._keys = upload(keys, device)
        self._biases: dict[Predicate, Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        bias = self._bias(rule.predicate, query.dtype)
        query = query[self._rows].transpose(0, 1)
        key = key.index_select(0, self._columns).transpose(0, 1)
        value = value.index_select(0, self._columns).transpose(0, 1)
        if rule.softcap is None and rule.sinks is None:
            output = F.scaled_dot_product_attention(
                query[None], key[None], value[None], bias, scale=rule.scale, enable_gqa=True
            )[0]
        else:
            output = _explicit_attention(query, key, value, bias, rule)
        return output.transpose(0, 1)

    def _bias(self, predicate: Predicate, dtype: torch.dtype) -> Tensor:
        if predicate not in self._biases:
            query, query_depth = self._queries[:, :, None]
            key, key_depth, key_end = self._keys[:, None, :]
            zero = query.new_zeros(())
            seen = (key <= query) & (query < key_end)
            seen &= predicate(zero, zero, query_depth, key_depth)
            self._biases[predicate] = torch.where(seen, 0.0, -torch.inf).to(dtype)
        return self._biases[predicate]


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
