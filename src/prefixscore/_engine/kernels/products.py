"""Matrix products on the CPU, through oneDNN wherever torch's usual library is no faster.

With AVX-512 that is everywhere, and with AVX2 only on a few rows. The operators used here are
private to torch, so the usual product stands in if they go.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._engine.device.operators import opaque

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_FEW_ROWS = 32


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by the fastest means that leave `weight` as it is."""
    if weight.device.type == "cpu" and weight.dtype == torch.float32 and is_fast(weight.dtype):
        return product(states, weight, bias)
    return F.linear(states, weight, bias)


def product(states: Tensor, weight: Tensor, bias: Tensor | None, silu: bool = False) -> Tensor:
    """`weight` may be `reordered`. `silu` applies that activation on the way out."""
    if torch.compiler.is_dynamo_compiling():  # one graph must serve any number of rows
        return _product_in_a_graph(states, weight, bias, silu)
    if not (rows := states.shape[:-1].numel()):
        return states.new_empty(*states.shape[:-1], weight.shape[0])
    if _HAS_AVX512 or rows <= _FEW_ROWS:
        then = "swish" if silu else "none"
        return _operator("linear_pointwise")(states, weight, bias, then, [], "")
    output = F.linear(states, weight, bias)
    return F.silu(output, inplace=True) if silu else output


_product_in_a_graph = opaque(
    "product(Tensor states, Tensor weight, Tensor? bias, bool silu) -> Tensor",
    product,
    lambda states, weight, *_: states.new_empty(*states.shape[:-1], weight.shape[0]),
)


def reordered(weight: Tensor) -> Tensor:
    """The weight as its products read it, so that they need not reorder it every time."""
    if _HAS_AVX512:
        return _operator("reorder_linear_weight")(weight, None)
    return weight.T.contiguous().T  # which both libraries can read


@cache
def is_fast(dtype: torch.dtype) -> bool:
    """Whether oneDNN is here, and this CPU has instructions for products in `dtype`."""
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    if not (is_x86 and all(map(_operator, ["linear_pointwise", "reorder_linear_weight"]))):
        return False
    has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and has_bfloat16())


@cache
def _operator(name: str) -> Any:
    return getattr(torch.ops.mkldnn, f"_{name}", None)
