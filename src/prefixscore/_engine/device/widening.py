"""Running a half-precision model in float32, with no second copy of its weights."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

HALF = (torch.bfloat16, torch.float16)
_LOOK_UPS = (F.embedding, Tensor.__getitem__, Tensor.__len__, Tensor.size, Tensor.dim)
_ADDRESSES = (Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__)


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, in this thread alone.

    Digits that the weights lost when they were loaded cannot be brought back. Given their device,
    noise of that size stands in for those digits.
    """

    def __init__(self, rounded_on: torch.device | None = None) -> None:
        super().__init__()
        self._noise = rounded_on and torch.Generator(rounded_on).manual_seed(0)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _ADDRESSES and args[0].dtype in HALF:
            # A widened copy would be freed before that kernel read it.
            raise RuntimeError("it has a kernel outside torch, which cannot be widened")
        is_attribute = getattr(func, "__name__", None) == "__get__"
        if is_attribute or func in _LOOK_UPS:  # a whole vocabulary's table would take gigabytes
            table = args[1] if func is F.embedding else args[0]
            found = func(*args, **(kwargs or {}))
            return self._widen(found, is_weight=isinstance(table, torch.nn.Parameter))
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _widen(self, value: Any, *, is_weight: bool = False) -> Any:
        if not (isinstance(value, Tensor) and value.dtype in HALF):
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
        is_weight = is_weight or isinstance(value, torch.nn.Parameter)
        value = value.to_dense() if value.is_mkldnn else value
        if not (self._noise and is_weight):
            return value.float()
        lost = 0.37 * torch.finfo(value.dtype).eps  # half a last digit, as a share of the value
        wide = torch.empty_like(value, dtype=torch.float32)
        return wide.uniform_(1 - lost, 1 + lost, generator=self._noise).mul_(value)
