"""Putting a float32 model's linear layers into int16, with a sample text to fit and check them."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import MethodType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from transformers.pytorch_utils import Conv1D

from prefixscore._engine.cpu.allocator import return_freed_memory
from prefixscore._engine.cpu.int16.build import kernel
from prefixscore._engine.cpu.int16.linear import MOST_INPUTS, Int16Linear, matrix_of, swiglu
from prefixscore._engine.cpu.prepack import is_plain_swiglu
from prefixscore._engine.drift import Drift, usual_distance
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.hf.precision import readable, states_and_scores
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import UsageError

_MOST_ERROR = 0.05  # in the median token: a share of its state, or nats
_USUAL_DRIFT = 0.01  # for a model with no output layer to measure it on
_USUAL_SHARE = 0.8
_MOST_SHRINKING = 64
_FEWEST_TOKENS = 16


def check_device(device: torch.device) -> None:
    """Raise `UsageError` if int16 cannot run there."""
    if device.type != "cpu":
        raise UsageError(f"cannot use --dtype int16 on {device}: it needs --device cpu")
    kernel()


@torch.no_grad()
def to_int16(model: Any, sample: Tokens, warn: Callable[[str], None]) -> tuple[Backbone, Drift]:
    """Afterwards the model can only be called: it cannot be trained, moved or saved."""
    if getattr(model, "is_quantized", False):
        raise UsageError("cannot use --dtype int16: this model runs its own quantised layers")
    before = Backbone(model)
    if len(sample := readable(before, sample)) < _FEWEST_TOKENS:  # its tokenizer knows no English
        usable = np.setdiff1d(np.arange(before.vocabulary), before.placeholders)
        sample = readable(before, np.random.default_rng(0).choice(usable, 4 * _FEWEST_TOKENS))
    exact = states_and_scores(before, sample)
    if not (inputs := _input_sizes(model, sample)):
        raise UsageError("cannot use --dtype int16: the model has no plain linear layers")
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    for layer, sizes in inputs.items():
        tied = layer.weight if layer.weight in tables else None
        Int16Linear.take_over(layer, _factors(sizes, matrix_of(layer)))
        if tied is not None:  # it stays in memory anyway, and must be counted once
            layer.weight = tied
        return_freed_memory(layer.weight.nbytes)  # the old weights
    for module in model.modules():
        if is_plain_swiglu(module, Int16Linear, swiglu):
            module.forward = MethodType(swiglu, module)

    backbone = Backbone(model)
    rounded = states_and_scores(backbone, sample)
    shares = np.linalg.norm(rounded[0] - exact[0], axis=1) / np.linalg.norm(exact[0], axis=1)
    backbone.int16_errors = errors = np.abs(rounded[-1] - exact[-1])
    has_head = backbone.head is not None
    if not np.max([np.median(shares), np.median(errors) * has_head]) <= _MOST_ERROR:
        raise UsageError("cannot use --dtype int16: it changes this model's results too much")
    token = usual_distance(rounded[1], exact[1]) if has_head else _USUAL_DRIFT
    if (share := _converted_share(model)) < _USUAL_SHARE:
        warn(f"int16 gains less on this model: only {share:.0%} of it is plain linear layers.")
    return backbone, Drift("int16", token, np.stack([rounded[0], exact[0]]))


def _factors(sizes: Tensor, weight: Tensor) -> Tensor:
    """A row is rounded in steps that its largest inputs set, and a few channels are always large.

    So those are shrunk, and their weights grow to match. The error is least when the two meet.
    The factors are powers of two, which lose no digits and are nearly always the same on any CPU.
    """
    excess = sizes / weight.norm(dim=0)
    shrinking = (excess / excess.nanmedian()).sqrt().nan_to_num(1).clamp(1, _MOST_SHRINKING)
    return torch.ldexp(torch.ones_like(sizes), -shrinking.log2().round().int())


def _input_sizes(model: Any, sample: Tokens) -> dict[Any, Tensor]:
    """For each layer that can be converted, how large each of its inputs is on the sample.

    A layer cannot be if other code reads its weights, as Mamba's does.
    """
    squares, calls = dict[Any, Tensor](), Counter[Any]()

    def note(layer: Any, args: Any, kwargs: Any) -> None:
        states = args[0] if args else next(iter(kwargs.values()))
        rows = F.normalize(states.reshape(-1, states.shape[-1]).float(), dim=1)
        squares[layer] = rows.square().sum(0) + squares.get(layer, 0)
        calls[layer] += 1

    with ExitStack() as hooks, _Uses() as uses:
        for layer in model.modules():
            if type(layer) in (nn.Linear, Conv1D) and "forward" not in vars(layer):
                hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        model(input_ids=torch.from_numpy(sample).long()[None], use_cache=False)
    return {
        layer: total.sqrt()
        for layer, total in squares.items()
        if uses.of[layer.weight] == calls[layer]
        and layer.weight.dtype == torch.float32
        and 0 < len(total) <= MOST_INPUTS
    }


class _Uses(TorchFunctionMode):
    """Counts the tensors that are made from each weight. A look-up in a tied table is not one."""

    def __init__(self) -> None:
        super().__init__()
        self.of = Counter[Tensor]()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not F.embedding and any(map(torch.is_tensor, tree_leaves(result))):
            self.of.update(v for v in tree_leaves((args, kwargs)) if isinstance(v, nn.Parameter))
        return result


def _converted_share(model: Any) -> float:
    """Of all its weights but the tables that are only looked up."""
    weights = Counter[bool]()
    for module in model.modules():
        if not isinstance(module, nn.Embedding):
            own = module.parameters(recurse=False)
            weights[isinstance(module, Int16Linear)] += sum(map(Tensor.numel, own))
    return weights[True] / weights.total()
