"""The probe's look inside a hybrid model. A wrong recurrent state may move a short test's scores by
less than half precision's rounding, or not at all. So each convolution and scan of the forest is
compared with the family's own function, run in float32 on the same inputs, path by path."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from prefixscore._engine.kernels.interface import CannotShareError
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices
from prefixscore._engine.unpacked.plan import padded

_LEAST_SHARE = 1e-3  # of the largest output; after a large gate the family's own rounding nears it


class _Call(NamedTuple):
    own: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Any


class Witness:
    """Notes the calls of all passes over one forest."""

    def __init__(self, forest: Forest) -> None:
        self._passes: list[tuple[Indices, list[_Call]]] = []
        leaves = np.flatnonzero(forest.end == np.arange(len(forest)) + 1)
        self._paths = [forest.path_to(leaf) for leaf in leaves]
        self._size = len(forest)

    def for_pass(self, nodes: Indices) -> Callable[..., None]:
        calls: list[_Call] = []
        self._passes.append((nodes, calls))

        def note(own: Any, args: Any, kwargs: Any, output: Any) -> None:
            calls.append(_Call(own, args, kwargs, tree_leaves(output)[0].clone()))

        return note

    def check(self) -> None:
        """Raise `CannotShareError` if a node's latest output is wrong. It waits for a GPU."""
        nodes, passes = zip(*self._passes, strict=True)
        latest = np.zeros(self._size, np.int64)
        np.maximum.at(latest, np.concatenate(nodes), np.arange(sum(map(len, nodes))))
        rows = torch.from_numpy(latest[padded(self._paths)])
        lengths = torch.tensor([len(path) for path in self._paths])
        is_real = torch.arange(rows.shape[1]) < lengths[:, None]
        for calls in zip(*passes, strict=True):
            _check(calls, rows, is_real)


def _check(calls: tuple[_Call, ...], rows: Tensor, is_real: Tensor) -> None:
    own = calls[0].own
    axis = 2 if "conv" in own.__name__ else 1  # of the tokens

    def by_path(*parts: Any) -> Any:
        if not isinstance(first := parts[0], Tensor) or not first.is_floating_point():
            return first
        if first.dim() < 3:  # weights
            return first.float()
        joined = torch.cat(parts, axis).movedim(axis, 1)[0]
        return joined[rows].movedim(1, axis).float().contiguous()

    flat, shapes = zip(*(tree_flatten((call.args, call.kwargs)) for call in calls), strict=True)
    args, kwargs = tree_unflatten(map(by_path, *flat), shapes[0])
    exact = tree_leaves(own(*args, **kwargs))[0].movedim(axis, 1)[is_real]
    found = by_path(*(call.output for call in calls)).movedim(axis, 1)[is_real]
    rounding = torch.finfo(calls[0].output.dtype)
    allowed = rounding.eps * (exact.abs() + rounding.tiny) + _LEAST_SHARE * exact.abs().max()
    if not ((difference := (found - exact).abs()) <= allowed).all():
        raise CannotShareError(
            f"a test forest differs from its {own.__name__} by {difference.max():.2g}"
        )
