"""Float32 matrix products on the CPU, through oneDNN, with weights laid out as it likes them.

torch's usual product lays the weights out anew on every call, which dominates when a call has few
rows. The operators used here are private to torch, so the usual one stands in if they go.
"""

import logging
from collections import Counter
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prefixscore._errors import first_line

_log = logging.getLogger(__name__)


def linear(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by the fastest means that leave `weight` as it is."""
    if weight.device.type == "cpu" and weight.dtype == torch.float32 and _has_onednn():
        return _product(states, weight, bias)
    return F.linear(states, weight, bias)


def pack_weights(model: Any, body: Any) -> None:
    """Replace the weights of the body's linear layers, unless the model then gives other results.

    Afterwards those layers can only be called: the model cannot be trained, moved or saved.
    """
    if model.device.type != "cpu" or model.dtype != torch.float32 or not _has_onednn():
        return
    owners = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    layers = [m for m in body.modules() if type(m) is torch.nn.Linear and owners[m.weight] == 1]
    called: set[Any] = set()
    hooks = [layer.register_forward_pre_hook(lambda m, _: called.add(m)) for layer in layers]
    try:
        expected = _trial(body)
    except Exception:  # a body that cannot run by itself is left to the plain mode
        return
    finally:
        for hook in hooks:
            hook.remove()
    for layer in called:
        _become(layer, _PackedLinear, _onednn("reorder_linear_weight")(layer.weight.data, None))
    try:
        torch.testing.assert_close(_trial(body), expected, rtol=1e-3, atol=1e-3)
    except Exception as error:  # its code reads the weights itself
        _log.info("The weights stay as they are: %s.", first_line(error))
        for layer in called:
            _become(layer, torch.nn.Linear, layer.weight.data.to_dense())


class _PackedLinear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return _product(input, self.weight, self.bias)


def _become(layer: Any, kind: type, weight: Tensor) -> None:
    layer.__class__, layer.weight = kind, torch.nn.Parameter(weight, requires_grad=False)


def _product(states: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not states.numel():
        return states.new_empty(*states.shape[:-1], weight.shape[0])
    return _onednn("linear_pointwise")(states, weight, bias, "none", [], "")


@torch.no_grad()
def _trial(body: Any) -> Tensor:
    return body(input_ids=torch.arange(2, 8)[None], use_cache=False).last_hidden_state


@cache
def _has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and all(map(_onednn, ["linear_pointwise", "reorder_linear_weight"]))


@cache
def _onednn(name: str) -> Any:
    return getattr(torch.ops.mkldnn, f"_{name}", None)
