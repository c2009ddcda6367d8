"""The probe's look inside a pass. In half precision a model's own rounding is large enough to hide
a wrong kernel, so each of its results is compared with the portable kernel's, in float32."""

from typing import Any

import torch
from torch import Tensor

from prefixscore._engine.kernels.head import LinearHead
from prefixscore._engine.kernels.interface import CannotShareError, Kernel, LayerRule
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

_LEAST_SHARE = 1e-3  # of the largest value; float32's own rounding of large scores comes near it


def checked(kernel: Any) -> type[Kernel]:
    """The kernel, which now raises `CannotShareError` where it is wrong. It waits for a GPU."""
    if kernel is TiledKernel:
        return kernel

    class Checked(kernel):
        def __init__(
            self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
        ) -> None:
            super().__init__(forest, queries, keys, device)
            self._portable = TiledKernel(forest, queries, keys, device)

        def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            kernel.check(rule, query.device)
            found = super().__call__(query, key, value, rule)
            query, key, value = (tensor.to(found.dtype).float() for tensor in (query, key, value))
            # The weights are rounded once, and so is their mix of the values.
            share = max(2 * torch.finfo(found.dtype).eps, _LEAST_SHARE)
            exact = self._portable(query, key, value, rule)
            _compare("attention", found, exact, share * value.abs().max())
            return found

        @staticmethod
        def read(head: LinearHead, states: Tensor, rows: Indices, targets: Indices) -> Tensor:
            found = kernel.read(head, states, rows, targets)
            exact = head.read(states.to(head.weight.dtype), rows, targets)[:, 0]
            _compare("output head", found[:, 0], exact, _LEAST_SHARE * (1 + exact.abs().max()))
            return found

    return Checked


def _compare(part: str, found: Tensor, exact: Tensor, allowed: Tensor) -> None:
    if not (difference := (found.float() - exact).abs().max()) <= allowed:
        raise CannotShareError(f"its {part} differs from the tiled kernel's by {difference:.2g}")
