"""A linear layer whose only weights are in int16."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from prefixscore._engine.cpu.int16.build import kernel
from prefixscore._engine.device.operators import opaque

MOST_INPUTS = 1 << 17  # the kernel keeps a row on its stack


class Int16Linear(nn.Linear):
    """Its `weight` keeps its shape and dtype, which model code may ask for, but holds only NaN."""

    packed: Tensor
    """Bytes, in an order that only the kernel knows."""
    factors: Tensor
    """What each input is multiplied by. Its weights were divided by that."""

    @classmethod
    def take_over(cls, layer: Any, factors: Tensor) -> None:
        """Turn a float32 `nn.Linear` or `Conv1D` into one of these."""
        weight = matrix_of(layer).float().contiguous()
        bias = weight.new_zeros(len(weight)) if layer.bias is None else layer.bias.float()
        packed = weight.new_zeros(kernel().packed_bytes(*weight.shape), dtype=torch.uint8)
        tensors = weight, 1 / factors, bias.contiguous(), packed
        kernel().pack(*map(Tensor.data_ptr, tensors), *weight.shape, torch.get_num_threads())

        layer.register_buffer("packed", packed, persistent=False)
        layer.register_buffer("factors", factors, persistent=False)
        layer.out_features, layer.in_features = weight.shape
        blank = weight.new_full((), torch.nan).expand(layer.weight.shape)
        layer.__class__, layer.weight = cls, nn.Parameter(blank, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.factors, self.packed, self.out_features, None)

    def columns(self, states: Tensor, block: slice) -> Tensor:
        """That part of the output. It must start at a multiple of 32, where a panel does."""
        first, stop, _ = block.indices(self.out_features)
        packed = self.packed[kernel().packed_bytes(first, self.in_features) :]
        return _product(states, self.factors, packed, stop - first, None)


def matrix_of(layer: Any) -> Tensor:
    """[outputs, inputs]"""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def swiglu(mlp: Any, states: Tensor) -> Tensor:
    """A gated MLP's forward, with its activation inside the last product."""
    gate, up, down = mlp.gate_proj(states), mlp.up_proj(states), mlp.down_proj
    return _product(up, down.factors, down.packed, down.out_features, gate)


def _product(
    states: Tensor, factors: Tensor, packed: Tensor, columns: int, gate: Tensor | None
) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _product_in_a_graph(states, factors, packed, columns, gate)
    width, output = factors.numel(), _blank(states, factors, packed, columns)
    states = _checked(states, width)
    gate = None if gate is None else _checked(gate, width)
    addresses = (t if t is None else t.data_ptr() for t in (states, gate, factors, packed, output))
    rows = states.numel() // width
    if not kernel().product(*addresses, rows, columns, width, torch.get_num_threads()):
        raise MemoryError
    return output


def _checked(rows: Tensor, width: int) -> Tensor:
    """The kernel sees only an address."""
    if rows.shape[-1] != width or rows.dtype != torch.float32 or not rows.is_cpu:
        raise RuntimeError(f"expected rows of {width} floats, not {rows.dtype} {[*rows.shape]}")
    return rows.contiguous()


def _blank(states: Tensor, _factors: Tensor, _packed: Tensor, columns: int, *_: Any) -> Tensor:
    return states.new_empty(*states.shape[:-1], columns)


_product_in_a_graph = opaque(
    "int16_product(Tensor states, Tensor factors, Tensor packed, int columns, Tensor? gate) "
    "-> Tensor",
    _product,
    _blank,
)
