"""What an attention kernel must do. `choose/ladder.py` lists the ones that a model tries."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from prefixscore._engine.kernels.head import LinearHead
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import Indices

Predicate = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""A model's own rule for (batch, head, query position, key position), such as a window."""


class CannotShareError(Exception):
    """The model asks for something that this way of sharing does not do."""


@dataclass(frozen=True)
class LayerRule:
    """How one layer weighs its keys."""

    predicate: Predicate
    scale: float
    softcap: float | None
    sinks: Tensor | None


class Kernel(Protocol):
    """Attention of the nodes `queries` over the nodes `keys`, planned once for all layers."""

    name: ClassVar[str]

    def __init__(
        self, forest: Forest, queries: Indices, keys: Indices, device: torch.device
    ) -> None: ...

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        """All four tensors are [tokens, heads, width]."""

    @staticmethod
    def check(rule: LayerRule, device: torch.device) -> None:
        """Raise `CannotShareError` if it would be wrong on longer paths than the probe's."""
        return None

    @staticmethod
    def read(head: LinearHead, states: Tensor, rows: Indices, targets: Indices) -> Tensor:
        """A kernel may bring a faster output head of its own."""
        return head.read(states, rows, targets)
