"""Matrix products on the CPU, through oneDNN.

The operators used here are private to torch, so the usual product stands in if they go.
"""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by the fastest means that leave `weight` as it is."""
    if weight.device.type == "cpu" and weight.dtype == torch.float32 and is_fast(weight.dtype):
        return product(states, weight, bias)
    return F.linear(states, weight, bias)


def product(states: Tensor, weight: Tensor, bias: Tensor | None, then: str = "none") -> Tensor:
    """`weight` may be `reordered`. `then` names an activation, which is applied on the way out."""
    if not states.numel():
        return states.new_empty(*states.shape[:-1], weight.shape[0])
    return _operator("linear_pointwise")(states, weight, bias, then, [], "")


def reordered(weight: Tensor) -> Tensor:
    """The weight as oneDNN lays it out, which it would otherwise do anew in every product."""
    return _operator("reorder_linear_weight")(weight, None)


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
