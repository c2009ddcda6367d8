"""One pass through a model's recurrent layers. They are told apart by call order."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.relay import Relay
from prefixscore._engine.kernels.convolution import TreeConvolution
from prefixscore._engine.kernels.scan import TreeScan
from prefixscore._engine.trie.lineage import Handover


class Memory(NamedTuple):
    """What one convolution or scan hands on: the tensors of a `Carried`."""

    states: Tensor
    inputs: Sequence[Tensor]


def state_bytes(layout: list[Memory]) -> int:
    """What one node's states take, over all layers."""
    return sum(_bytes_of_one(layer.states) for layer in layout)


def input_bytes(layout: list[Memory]) -> int:
    """What one node's inputs take, over all layers."""
    return sum(_bytes_of_one(tensor) for layer in layout for tensor in layer.inputs)


class Recurrence:
    def __init__(
        self,
        handover: Handover,
        chunk: int,
        device: torch.device,
        *,
        cached: Iterator[Tensor] | None,
        held: Iterator[Memory] | None,
        store: Callable[[int, Tensor], None] | None,
    ) -> None:
        """`cached` and `held` yield layer after layer. `store` takes states for the cache."""
        self._handover, self._chunk, self._device = handover, chunk, device
        self._cached, self._held, self._store = cached, held, store
        self.carried, self.kept = handover.kept, Relay[Memory]()
        indices = handover.kept_states, handover.kept_rows, handover.stored_states
        self._kept_states, self._kept_rows, self._stored = upload(
            np.concatenate(indices), device
        ).split([len(some) for some in indices])
        self._convolutions: dict[int, TreeConvolution] = {}
        self._scan: TreeScan | None = None
        self.witness: Callable[..., None] | None = None
        """The probe's, which is shown each call that the model makes."""

    def convolve(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        reach = weight.shape[1] - 1
        if reach not in self._convolutions:
            self._convolutions[reach] = TreeConvolution(self._handover, reach, self._device)
        states, rows = self._with_earlier(inputs.new_zeros(1, reach, len(weight)), [inputs])
        output, states = self._convolutions[reach](states, rows[0], weight, bias)
        self._hand_on(states, rows)
        return output

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, gate: Tensor, rate: Tensor | None
    ) -> Tensor:
        if not self._scan:
            # A CPU does best on what fits its caches, and a GPU on few launches. A pass of
            # any shape fills 128 chunks, so that its memory does not depend on its rows.
            most = 16 if self._device.type == "cpu" else 128
            self._scan = TreeScan(self._handover, self._chunk, most, self._device)
        groups, width = key.shape[1:]
        empty = key.new_zeros(1, groups, width, value[0].numel() // groups, dtype=torch.float32)
        inputs = [key, value, gate] if rate is None else [key, value, gate, rate]
        states, rows = self._with_earlier(empty, inputs)
        output, states = self._scan(states, query, *rows)
        self._hand_on(states, rows)
        return output

    def release(self) -> None:
        self._cached = self._held = self._scan = None
        self._convolutions.clear()

    def _with_earlier(self, empty: Tensor, inputs: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        states = [empty, next(self._cached)] if self._cached else [empty]
        if self._held:
            held = next(self._held)
            states.append(held.states)
            if len(held.inputs[0]):
                inputs = [torch.cat(pair) for pair in zip(held.inputs, inputs, strict=True)]
        return torch.cat(states), inputs

    def _hand_on(self, states: Tensor, rows: list[Tensor]) -> None:
        layer = len(self.kept.layers)
        inputs = [tensor.index_select(0, self._kept_rows) for tensor in rows]
        self.kept.add(Memory(states.index_select(0, self._kept_states), inputs))
        if self._store:
            self._store(layer, states.index_select(0, self._stored))


def _bytes_of_one(tensor: Any) -> int:
    return tensor.shape[1:].numel() * tensor.element_size()
