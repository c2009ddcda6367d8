"""How close to float32 a result must be, and how close half precision comes."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from prefixscore._engine.device.transfers import upload, without_cudnn_attention
from prefixscore._engine.device.widening import HALF, InFloat32
from prefixscore._engine.drift import Drift, usual_distance
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)

_FLOAT16 = torch.finfo(torch.float16)
# The SmolLM2 models reach 19,000 to 24,000 on ordinary text, and a quarter more on odd tokens.
_HIGHEST_SAFE = _FLOAT16.max / 2
_MOST_STATE_ERROR = 0.05


def float32_tolerance(log_prob: Any) -> Any:
    return 1e-3 + 1e-4 * np.abs(log_prob)


def half_tolerance(plain_drift: Any, tokens: Any) -> Any:
    return 3 * plain_drift + 0.01 * tokens


def usual_drift(dtype: torch.dtype) -> float:
    """What stands in where the drift cannot be measured: 0.1 nats in bfloat16."""
    return 13 * torch.finfo(dtype).eps


@torch.inference_mode()
@without_cudnn_attention()
def measure_drift(backbone: Backbone, sample: Tokens, *, weights_rounded: bool) -> Drift:
    if backbone.dtype not in HALF:
        return Drift()
    name, token = str(backbone.dtype).removeprefix("torch."), usual_drift(backbone.dtype)
    try:
        sample = readable(backbone, sample)
        rounded = states_and_scores(backbone, sample)
        with InFloat32(backbone.device if weights_rounded else None):
            exact = states_and_scores(backbone, sample)
        if not all(np.isfinite(values).all() for values in (*rounded, *exact)):
            raise OverflowError("the sample overflows")
    except Exception as error:  # no room for one layer in float32, or code that needs its dtype
        _log.info("The drift cannot be measured, so a usual one is assumed: %s.", first_line(error))
        return Drift(name, token)
    if backbone.head is not None:
        token = usual_distance(rounded[1], exact[1])
    return Drift(name, token, np.stack([rounded[0], exact[0]]))


@torch.inference_mode()
@without_cudnn_attention()
def headroom_fault(backbone: Backbone, sample: Tokens) -> str | None:
    """Why this model, which is in float16, should not stay so. None if it has room to spare."""
    weights = [w for w in backbone.model.parameters() if w.dtype == torch.float16 and w.numel()]
    peaks = torch.stack(list(map(_peak, weights))).cpu()
    if not peaks.isfinite().all():
        return "some of its weights overflow"
    is_matrix = torch.tensor([weight.dim() > 1 for weight in weights])
    if (is_matrix & (peaks > 0) & (peaks < _FLOAT16.smallest_normal)).any():
        return "some of its weights underflow"
    sample = readable(backbone, sample)
    try:
        with _activation_peaks(backbone) as activations:
            rounded = _states(backbone, sample).float()
    except Exception as error:  # such as a kernel that exists only for bfloat16
        return f"it fails with {type(error).__name__}: {first_line(error)}"
    if not (peak := torch.stack([*activations, _peak(rounded)]).max().item()) <= _HIGHEST_SAFE:
        return f"its activations reach {peak:,.0f}" if np.isfinite(peak) else "it overflows"
    # An overflow inside one operation, such as a square in a norm, can leave finite nonsense.
    with suppress(Exception), InFloat32():
        exact = _states(backbone, sample)
        share = ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median().item()
        if share > _MOST_STATE_ERROR:
            return f"its hidden states are off by {share:.0%}"
    return None


def readable(backbone: Backbone, sample: Tokens) -> Tokens:
    return sample[sample < backbone.vocabulary][: backbone.context]


def _states(backbone: Backbone, sample: Tokens) -> Tensor:
    tokens = upload(sample.astype(np.int64), backbone.device)
    return backbone.run_on(None, tokens[None], keep=False)[0][0]


def states_and_scores(backbone: Backbone, sample: Tokens) -> list[np.ndarray]:
    found = [states := _states(backbone, sample)]
    if backbone.head is not None:
        rows = np.arange(len(sample) - 1)
        found.append(backbone.read(states[:-1], rows, sample[1:].astype(np.int64), 0)[:, 0])
    return [values.float().cpu().numpy() for values in found]


@contextmanager
def _activation_peaks(backbone: Backbone) -> Iterator[list[Tensor]]:
    """Gathers the peaks of what goes into and comes out of each module that has weights."""
    peaks: list[Tensor] = []

    def note(_module: Any, inputs: Any, outputs: Any) -> None:
        # The later arguments are masks, which hold the dtype's lowest value.
        for value in (*inputs[:1], *tree_leaves(outputs)[:1]):
            if isinstance(value, Tensor) and value.dtype == torch.float16 and value.numel():
                peaks.append(_peak(value))

    with ExitStack() as hooks:
        for module in backbone.body.modules():
            if list(module.parameters(recurse=False)):
                hooks.enter_context(module.register_forward_hook(note))
        yield peaks


def _peak(values: Tensor) -> Tensor:
    lowest, highest = values.aminmax()
    return torch.maximum(-lowest, highest).float()
