"""Making a model that we loaded fast on the CPU, with no second copy of its weights.

Its linear layers get a faster layout. In bfloat16 they alone compute in bfloat16, and the stream
between them is float32. A trial decides, since unknown model code may not allow either.
"""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from prefixscore._engine.cpu.allocator import return_freed_memory
from prefixscore._engine.device.widening import InFloat32
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels.products import is_fast, product, reordered
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)

_MOST_WIDENED = 0.1  # of the weights; a mixture's experts would double the model's size


def prepack(model: Any) -> None:
    """Afterwards the model can only be called: it cannot be trained, moved or saved."""
    if model.device.type != "cpu" or not is_fast(dtype := model.dtype):
        return
    backbone = Backbone(model)
    exactly = nullcontext if dtype == torch.float32 else InFloat32  # rounding would hide a fault
    with ExitStack() as undo:
        try:
            with _called_layers(backbone) as layers, exactly():
                expected = _trial(model)
            if dtype != torch.float32:
                _widen_stream(backbone, layers, undo)
            for layer in layers:
                _become(layer, _PackedLinear, reordered(layer.weight.data))
                undo.callback(_unpack, layer)
                return_freed_memory(layer.weight.numel() * dtype.itemsize)  # the old weights
            for module in backbone.body.modules():
                if is_plain_swiglu(module, _PackedLinear, _swiglu):
                    module.forward = MethodType(_swiglu, module)
                    undo.callback(delattr, module, "forward")
            with exactly():
                found = _trial(model)
            if model.dtype != dtype or not _close(found, expected):
                raise ValueError("its results would change")
            if dtype != torch.float32:
                _trial(model)  # it raises where the two dtypes meet
            undo.pop_all()
        except Exception as error:  # such as code that reads the weights itself
            _log.info("The weights stay as they are: %s.", first_line(error))


class _PackedLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return product(input.to(self.weight.dtype), self.weight, self.bias).to(input.dtype)


def _become(layer: Any, kind: type, weight: Tensor) -> None:
    layer.__class__, layer.weight = kind, nn.Parameter(weight, requires_grad=False)


def _unpack(layer: Any) -> None:
    _become(layer, nn.Linear, layer.weight.data.to_dense().contiguous())


def _swiglu(mlp: Any, states: Tensor) -> Tensor:
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    given = states.to(gate.weight.dtype)
    inner = product(given, gate.weight, gate.bias, silu=True)
    inner *= product(given, up.weight, up.bias)
    return product(inner, down.weight, down.bias).to(states.dtype)


@torch.no_grad()
def is_plain_swiglu(module: Any, kind: type, swiglu: Callable[[Any, Tensor], Tensor]) -> bool:
    """Whether its layers are of that kind, and `swiglu` gives what its own forward does."""
    parts = [getattr(module, f"{name}_proj", None) for name in ("gate", "up", "down")]
    if set(map(type, parts)) != {kind} or len(list(module.children())) > 4:
        return False
    if len(inspect.signature(module.forward).parameters) > 1:
        return False
    # Small states tell activations apart, and large ones would run into any clamp.
    weight = module.gate_proj.weight
    seeded = torch.Generator().manual_seed(0)
    noise = torch.randn(1, 4, weight.shape[1], generator=seeded, dtype=torch.float32)
    allowed = 1e-4 if weight.dtype == torch.float32 else 0.02
    with suppress(Exception):
        pairs = ((swiglu(module, noise * n), module(noise * n)) for n in (1, 10, 1000))
        return all((ours - own).norm() <= allowed * own.norm() for ours, own in pairs)
    return False


def _widen_stream(backbone: Backbone, layers: set[Any], undo: ExitStack) -> None:
    if type(backbone.head) is not nn.Linear:
        raise ValueError("what reads its last states may need them in bfloat16")
    tables = [module for module in backbone.body.modules() if isinstance(module, nn.Embedding)]
    narrow = {weight for module in (*layers, *tables) for weight in module.parameters()}
    others = [p for p in backbone.body.parameters() if p not in narrow and p.is_floating_point()]
    if sum(map(Tensor.numel, others)) > _MOST_WIDENED * sum(map(Tensor.numel, narrow)):
        raise ValueError("much of it is not in linear layers")
    for weight in others:
        undo.callback(setattr, weight, "data", weight.data)
        weight.data = weight.data.float()
    for table in tables:
        undo.enter_context(table.register_forward_hook(_to_float32))


def _to_float32(_module: Any, _inputs: Any, output: Tensor) -> Tensor:
    return output.float()


@contextmanager
def _called_layers(backbone: Backbone) -> Iterator[set[Any]]:
    """Gathers the linear layers that are called, and whose weights are theirs alone."""
    owners = Counter(p for _, p in backbone.model.named_parameters(remove_duplicate=False))
    called: set[Any] = set()
    with ExitStack() as hooks:
        for module in backbone.body.modules():
            if type(module) is nn.Linear and owners[module.weight] == 1:
                hooks.enter_context(module.register_forward_pre_hook(lambda m, _: called.add(m)))
        yield called


@torch.no_grad()
def _trial(model: Any) -> list[Tensor]:
    backbone = Backbone(model)
    output = backbone.body(input_ids=torch.arange(2, 8)[None], use_cache=False)
    states = output.last_hidden_state
    found = [states] if backbone.head is None else [states, backbone.logits(states[0], output)]
    return [values.float().nan_to_num(torch.nan, neginf=0) for values in found]


def _close(found: list[Tensor], expected: list[Tensor]) -> bool:
    pairs = zip(found, expected, strict=True)
    return all((ours - own).abs().max() <= 1e-3 * own.abs().max() for ours, own in pairs)
