"""Hybrid models' recurrent layers, reached through the functions that their families share.

transformers has no interface for these, as it has for attention. So during a pass a module runs a
copy of its own `forward` in which those functions' names mean ours. No class or global changes.
Ours assume the options that all families use. The probe finds out if a model asks for others.
"""

import inspect
from collections.abc import Callable
from functools import cache
from types import CellType, FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.masking_utils import causal_mask_function

from prefixscore._engine.device.operators import behind, opaque
from prefixscore._engine.hf.attention import Mask, Pass
from prefixscore._engine.kernels.interface import CannotShareError

_Function = Callable[..., Any]

_CONVOLUTIONS = {"causal_conv1d_fn", "causal_conv1d_forward"}
_SCANS = {"torch_chunk_gated_delta_rule", "mamba2_chunk_scan", "mamba2_scan_forward"}
_SPARSE = {"select_compression_indices", "build_attention_mask_from_topk"}
_CAUSAL = Mask(mask_function=causal_mask_function)


def mixers_of(body: Any) -> list[Any]:
    """The modules that convolve through a function that we know, and scan through one if at all."""
    return [
        module
        for module in body.modules()
        if (names := _names_in(module)) & _CONVOLUTIONS
        and (names & _SCANS or not any("A_log" in name for name, _ in module.named_parameters()))
    ]


def tree_forwards(body: Any) -> list[tuple[Any, _Function]]:
    """Each module that needs another `forward` in a pass, with that function."""
    found: list[tuple[Any, _Function]] = []
    for module in body.modules():
        if (names := _names_in(module)) & _SPARSE and not hasattr(body.config, "indexer_budget"):
            raise CannotShareError("its sparse attention cannot run a forest")
        if "select_compression_indices" in names:
            found.append((module, _nothing))  # an indexer picks every key, within its budget
        elif names & {*_CONVOLUTIONS, *_SCANS, *_MASKS}:
            if "forward" in vars(module):
                raise CannotShareError(f"its {type(module).__name__} has had its forward replaced")
            found.append((module, _rebound(type(module).forward)))
    return found


def _convolution(
    forest_pass: Pass,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **_: Any,
) -> Tensor:
    output = _convolve(forest_pass, hidden_states[0].T, weight, bias)
    if activation:
        output = ACT2FN[activation](output)
    return output.to(hidden_states.dtype).T[None]


def _delta_rule(
    forest_pass: Pass,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    **_: Any,
) -> tuple[Tensor, None]:
    dtype, scale = query.dtype, query.shape[-1] ** -0.5
    query, key = query[0].float(), key[0].float()
    query, key = query * (scale * _inverse_length(query)), key * _inverse_length(key)
    return _scan(forest_pass, query, key, value[0], g[0], beta[0]).to(dtype)[None], None


def _mamba2_scan(
    forest_pass: Pass,
    hidden_states: Tensor,
    dt: Tensor,
    decay_rates: Tensor,
    key: Tensor,
    query: Tensor,
    *,
    dt_bias: Tensor,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **others: Any,
) -> Tensor:
    inputs, steps = hidden_states[0].float(), F.softplus(dt[0].float() + dt_bias).clamp(*dt_limit)
    value, gate = inputs * steps[..., None], decay_rates * steps
    output = _scan(forest_pass, query[0], key[0], value, gate, None)
    return output.addcmul(inputs, others["D"][:, None])[None]


def _convolve(forest_pass: Any, *tensors: Tensor | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _convolve_in_a_graph(*tensors, forest_pass.handle)
    return forest_pass.recurrence.convolve(*tensors)


def _scan(forest_pass: Any, *tensors: Tensor | None) -> Tensor:
    if torch.compiler.is_dynamo_compiling():
        return _scan_in_a_graph(*tensors, forest_pass.handle)
    return forest_pass.recurrence.scan(*tensors)


def _inverse_length(vectors: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(vectors, dim=-1, keepdim=True).square() + 1e-6).rsqrt()


def _nothing(*_: Any, **__: Any) -> None:
    return None


_TREE_FORMS: dict[str, _Function] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _mamba2_scan,
}
_MASKS: dict[str, _Function] = {
    "create_recurrent_attention_mask": _nothing,  # it waits for the device to find no padding
    "build_attention_mask_from_topk": lambda *_, **__: _CAUSAL,
}


@cache
def _rebound(function: FunctionType) -> _Function:
    """A copy of the function, under copies of its decorators, that calls the tree forms."""
    scope, cells = function.__globals__, function.__closure__ or ()
    if inner := getattr(function, "__wrapped__", None):
        cells = tuple(CellType(_rebound(inner)) if c.cell_contents is inner else c for c in cells)
    else:
        # With a `__name__` in it, torch.compile would look names up in the module itself.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | _MASKS
        for name in set(function.__code__.co_names) & {*_CONVOLUTIONS, *_SCANS}:
            own, form = _in_plain_torch(scope[name]), _TREE_FORMS.get(name)
            scope[name] = _standing_in(own, form) if form else _rebound(own)
    copy = FunctionType(function.__code__, scope, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _standing_in(own: _Function, form: _Function) -> _Function:
    def call(*args: Any, forest_pass: Pass | None = None, **kwargs: Any) -> Any:
        if forest_pass is None or forest_pass.recurrence is None:
            raise CannotShareError("its layers do not hand keyword arguments on to their scans")
        output = form(forest_pass, *args, **kwargs)
        if forest_pass.recurrence.witness is not None:
            forest_pass.recurrence.witness(own, args, kwargs, output)
        return output

    return call


def _in_plain_torch(function: Any) -> Any:
    """Without the wrappers that would send it to flash-linear-attention or to the Hub's kernels."""
    if isinstance(function, torch.nn.Module):
        function = inspect.getclosurevars(type(function).forward).nonlocals["func"]
    return inspect.unwrap(function)


def _names_in(module: Any) -> set[str]:
    forward = inspect.getattr_static(type(module), "forward")
    return set(inspect.unwrap(forward).__code__.co_names) if inspect.isfunction(forward) else set()


# The pass is declared as changed, which keeps a layer's calls in their order.
_convolve_in_a_graph = opaque(
    "convolve(Tensor inputs, Tensor weight, Tensor? bias, Tensor(a!) forest_pass) -> Tensor",
    lambda *given: behind(given[-1]).recurrence.convolve(*given[:-1]).contiguous(),
    lambda inputs, *_: inputs.new_empty(inputs.shape, dtype=torch.float32),
)
_scan_in_a_graph = opaque(
    "scan(Tensor query, Tensor key, Tensor value, Tensor gate, Tensor? rate, "
    "Tensor(a!) forest_pass) -> Tensor",
    lambda *given: behind(given[-1]).recurrence.scan(*given[:-1]),
    lambda query, key, value, *_: value.new_empty(value.shape, dtype=torch.float32),
)
