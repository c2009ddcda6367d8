"""The GPU's attention kernel: one compiled `flex_attention` call a layer."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from prefixscore._engine.attention import CannotShareError, LayerRule, Predicate, upload
from prefixscore._engine.forest import Forest
from prefixscore._engine.paths import Indices

BLOCK = 128


class FusedKernel:
    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None:
        # Padding queries repeat the last one. Padding keys end at 0, so nothing sees them.
        queries = np.pad(queries, (0, _padding(len(queries))), mode="edge")
        seen = visible_blocks(forest, queries, keys)
        key_columns = (keys, forest.depth[keys], forest.end[keys])
        plan = (
            queries,
            forest.depth[queries],
            *(np.pad(column, (0, _padding(len(keys)))) for column in key_columns),
            seen.sum(1)[None, None],
            np.argsort(~seen, axis=1, kind="stable")[None, None],
        )
        self._plan = [upload(array.astype(np.int32), device) for array in plan]
        for tensor in self._plan:
            _let_vary(tensor, [0] if tensor.dim() == 1 else list(range(2, tensor.dim())))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        if rule.sinks is not None:
            raise CannotShareError("the fused kernel has no attention sinks")
        padded = [F.pad(t, (0, 0, 0, 0, 0, _padding(len(t)))) for t in (query, key, value)]
        for tensor in padded:
            _let_vary(tensor, [0])
        output = _compiled()(*padded, self._plan, rule.predicate, rule.scale, rule.softcap)
        return output[: len(query)]


def visible_blocks(forest: Forest, queries: Indices, keys: Indices) -> np.ndarray:
    """[query blocks, key blocks]: whether any query of the one sees any key of the other."""
    rows = (forest.seen_by(keys, block) for block in queries.reshape(-1, BLOCK))
    padded = (np.pad(row, (0, _padding(len(keys)))) for row in rows)
    return np.stack([row.reshape(-1, BLOCK).any(1) for row in padded])


def _padding(length: int) -> int:
    # Whole blocks, and at least two: the compiler makes a special case of a size of one.
    return max(-length % BLOCK, 2 * BLOCK - length)


def _let_vary(tensor: Tensor, dimensions: list[int]) -> None:
    """Compile for any size in these dimensions, so that a new forest needs no new kernel."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimensions)


@cache
def _compiled() -> Callable[..., Tensor]:
    return torch.compile(_attend, fullgraph=True)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: list[Tensor],
    predicate: Predicate,
    scale: float,
    softcap: float | None,
) -> Tensor:
    query_node, query_depth, key_node, key_depth, key_end, counts, blocks = plan

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        is_ancestor = (key_node[k] <= query_node[q]) & (query_node[q] < key_end[k])
        return is_ancestor & predicate(batch, head, query_depth[q], key_depth[k])

    def capped(score: Tensor, batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return score if softcap is None else torch.tanh(score / softcap) * softcap

    mask = BlockMask.from_kv_blocks(
        counts,
        blocks,
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
        seq_lengths=(query.shape[0], key.shape[0]),
        compute_q_blocks=False,
    )
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    output = flex_attention(query, key, value, capped, mask, scale, enable_gqa=True)
    return output[0].transpose(0, 1)
