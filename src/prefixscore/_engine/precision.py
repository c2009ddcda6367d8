"""How close to float32 a result must be, and how close half precision comes."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from prefixscore._engine.backbone import Backbone
from prefixscore._engine.paths import Fan, Stats
from prefixscore._engine.plain import OneByOne
from prefixscore._engine.ragged import Tokens
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)

HALF = (torch.bfloat16, torch.float16)
_LOOK_UPS = (F.embedding, torch.Tensor.__getitem__, torch.Tensor.__len__)
_USUAL_DRIFT = 13  # in units of the dtype's epsilon, which is 0.1 nats in bfloat16


def float32_tolerance(log_prob: Any) -> Any:
    return 1e-3 + 1e-4 * np.abs(log_prob)


def half_tolerance(plain_drift: Any, tokens: Any) -> Any:
    return 3 * plain_drift + 0.01 * tokens


@torch.inference_mode()
def token_drift(backbone: Backbone, sample: Tokens, *, weights_rounded: bool) -> float:
    """Nine in ten of the sample's log-probabilities are this close to float32's."""
    sample = sample[sample < backbone.vocabulary][: backbone.context]
    if backbone.dtype not in HALF or backbone.head is None or len(sample) < 2:
        return 0.0
    plain, fans = OneByOne(backbone, Stats()), [Fan.of_path(sample, 1)]
    try:
        with InFloat32(backbone.device if weights_rounded else None):
            exact = plain.score(fans).log_probs
    except Exception as error:  # no room for one layer in float32, or code that needs its dtype
        _log.info("The drift cannot be measured, so a usual one is assumed: %s.", first_line(error))
        return _USUAL_DRIFT * torch.finfo(backbone.dtype).eps
    return float(np.quantile(np.abs(plain.score(fans).log_probs - exact), 0.9))


class InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, since a float32 copy of the model may not fit.

    Digits that the weights lost when they were loaded cannot be brought back. Given their device,
    noise of that size stands in for those digits.
    """

    def __init__(self, rounded_on: torch.device | None = None) -> None:
        super().__init__()
        self._noise = rounded_on and torch.Generator(rounded_on).manual_seed(0)

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _LOOK_UPS:  # a whole vocabulary's table would take gigabytes
            table = args[1] if func is F.embedding else args[0]
            found = func(*args, **(kwargs or {}))
            return self._widen(found, is_weight=isinstance(table, torch.nn.Parameter))
        args, kwargs = tree_map(self._widen, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _widen(self, value: Any, *, is_weight: bool = False) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dtype in HALF):
            return torch.float32 if isinstance(value, torch.dtype) and value in HALF else value
        is_weight = is_weight or isinstance(value, torch.nn.Parameter)
        value = value.to_dense() if value.is_mkldnn else value
        if not (self._noise and is_weight):
            return value.float()
        lost = 0.37 * torch.finfo(value.dtype).eps  # half a last digit, as a share of the value
        wide = torch.empty_like(value, dtype=torch.float32)
        return wide.uniform_(1 - lost, 1 + lost, generator=self._noise).mul_(value)
