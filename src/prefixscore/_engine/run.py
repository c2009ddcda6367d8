"""What the two ways of sharing have in common: a run computes a forest's nodes and reads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.memory import Budget
from prefixscore._engine.device.transfers import download, upload
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels.interface import Kernel
from prefixscore._engine.trie.fans import Fan, Stats
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.ragged import NO_INDICES, Indices, spans


@dataclass
class SharedMode(ABC):
    backbone: Backbone
    budget: Budget
    stats: Stats
    cache: Any = None
    """Each mode has its own kind of prefix cache."""
    most_held: int = 0
    """What a top-k search may hold between its rounds, in the unit of `held_for`."""

    @property
    def least_stride(self) -> int:
        """Following a branch for fewer tokens than this saves nothing."""
        return 1

    def forget(self) -> None:
        if self.cache:
            self.cache.clear()

    @abstractmethod
    def start(self, forest: Forest) -> "Run": ...

    @abstractmethod
    def held_for(self, fan: Fan, beside: Iterable[Fan]) -> int:
        """What it takes to hold this fan's stem as well as those `beside`."""

    @abstractmethod
    def for_float32(self) -> "SharedMode":
        """The same way of sharing, with none of its parts that are tied to the model's dtype."""


class Run(ABC):
    """One forest's way through the model."""

    def __init__(self, forest: Forest) -> None:
        self.forest = forest
        self.done = np.zeros(len(forest), bool)
        self._values = torch.empty(0)

    @abstractmethod
    def compute(self, nodes: Indices, later: Indices = NO_INDICES) -> None:
        """Compute the sorted `nodes`, whose ancestors are among them or done.

        `later` lists, sorted, the nodes that a further call may ask for.
        """

    @abstractmethod
    def can_pause_after(self, nodes: Indices) -> bool:
        """Whether it can afford another call of `compute` after one for these nodes."""

    @abstractmethod
    def close(self) -> None:
        """Offer the prompts to later runs, and hold nothing but the values."""

    def whole(self) -> Callable[[], Tensor]:
        """Queue all the work. The function waits for the device, which may be given more."""
        self.compute(np.arange(len(self.forest)))
        values = self.values()
        self.close()
        return values

    def values(self) -> Callable[[], Tensor]:
        """Gives a row for each read, float32 on the CPU; zeros where its node is not done."""
        return download(self._values.float())

    def _reads_of(self, nodes: Indices) -> tuple[Indices, Indices, Indices]:
        """Which of `nodes` are read, their reads, and for each read its node among those."""
        order, offsets = self.forest.reads_by_node
        counts = offsets[nodes + 1] - offsets[nodes]
        read = np.flatnonzero(counts)
        rows = np.repeat(np.arange(len(read)), counts[read])
        return read, order[spans(offsets[nodes], counts)], rows

    def _read(
        self,
        backbone: Backbone,
        states: Tensor,
        reads: Indices,
        rows: Indices,
        kernel: type[Kernel] | None = None,
    ) -> Tensor:
        """A value for each of `reads`, whose hidden states are `states[rows]`."""
        if self.forest.top is None:
            return states[upload(rows, states.device)]
        return backbone.read(states, rows, self.forest.targets[reads], self.forest.top, kernel)

    def _store(self, reads: Indices, values: Tensor) -> None:
        if not len(self._values):
            self._values = values.new_zeros(len(self.forest.reads), values.shape[1])
        self._values.index_copy_(0, upload(reads, values.device), values)
