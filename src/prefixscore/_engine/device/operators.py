"""How a compiled graph calls our own Python, which it must not trace."""

from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("prefixscore", "FRAGMENT")
_HANDLED: WeakValueDictionary[int, Any] = WeakValueDictionary()


def opaque(schema: str, function: Callable[..., Tensor], blank: Callable[..., Tensor]) -> Any:
    """`function` as an operator. `blank` gives an empty tensor that is laid out as its result."""
    # A call through `torch.library.custom_op` costs several times as much.
    name = _LIBRARY.define(schema)
    _LIBRARY.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"prefixscore::{name}", blank, lib=_LIBRARY)
    return getattr(torch.ops.prefixscore, name).default


def handle_of(value: object) -> Tensor:
    """Operators take only tensors and numbers, and each new number would need a new graph."""
    _HANDLED[id(value)] = value
    return torch.tensor([id(value)], device="cpu")


def behind(handle: Tensor) -> Any:
    return _HANDLED[handle.tolist()[0]]
