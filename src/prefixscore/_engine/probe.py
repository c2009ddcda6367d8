"""The check at load: a small branching forest must give what separate forwards give."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from prefixscore._engine.attention import CannotShareError, Kernel, KeyValue
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.forest import build_forest
from prefixscore._engine.lanes import Lanes
from prefixscore._engine.paths import Path, Stats
from prefixscore._engine.plain import PlainMode
from prefixscore._engine.shared import Run, SharedMode
from prefixscore._errors import first_line

_HALF = (torch.bfloat16, torch.float16)


def float32_tolerance(log_prob: Any) -> Any:
    return 1e-3 + 1e-4 * np.abs(log_prob)


def half_tolerance(plain_drift: Any, tokens: Any) -> Any:
    return 3 * plain_drift + 0.01 * tokens


class Probe:
    def __init__(self, backbone: Backbone, longest: int) -> None:
        self._backbone = backbone
        # On a GPU the forest spans several of the fused kernel's blocks.
        length = min(192 if backbone.device.type == "cuda" else 16, longest)
        self._fork = length // 2 + 1
        self._budget = min(2 * length, longest)  # cuts the forest, so carried keys are tested too
        tokens = np.random.default_rng(0).integers(backbone.vocabulary, size=(4, length))
        tokens[1, : self._fork] = tokens[0, : self._fork]
        tokens[2, :3] = tokens[0, :3]
        self._paths = [Path(row, 1) for row in tokens.astype(np.int32)]
        self._plain = self._measure(PlainMode(backbone, Stats()))

    def looks_ahead(self) -> bool:
        """Whether a token's score depends on the tokens after it."""
        if self._backbone.head is None:
            return False
        first, second = self._plain[:2, : self._fork - 1]
        return bool(np.abs(first - second).max() > (0.5 if self._is_half else 1e-2))

    def failure(self, kernel: type[Kernel], lanes: Lanes | None) -> str | None:
        """Why sharing in this way is wrong on this model, or None if it is right."""
        mode = SharedMode(
            self._backbone, kernel, self._budget, Stats(), lanes=lanes, fewest_in_a_lane=1
        )
        try:
            shared = self._measure(mode)
        except CannotShareError as error:
            return str(error)
        except Exception as error:  # whatever unknown model code raises, the plain mode works
            return f"a packed forward fails ({type(error).__name__}: {first_line(error)})"
        difference = np.abs(shared - self._plain)
        if (difference <= float32_tolerance(self._plain)).all():
            return None
        if self._is_half and (difference <= half_tolerance(self._plain_drift, 1)).all():
            return None
        return f"a test forest differs from separate forwards by {difference.max():.2g}"

    def layout(self, kernel: type[Kernel]) -> list[KeyValue]:
        """Empty keys and values, shaped as each layer makes them."""
        mode = SharedMode(self._backbone, kernel, 2, Stats())
        run = Run(mode, build_forest([self._paths[0].tokens[:2]], [1]))
        run.compute(np.arange(2))
        return run.held.layers

    @property
    def _is_half(self) -> bool:
        return self._backbone.dtype in _HALF

    @cached_property
    def _plain_drift(self) -> float:
        with _InFloat32():
            exact = self._measure(PlainMode(self._backbone, Stats()))
        return float(np.abs(self._plain - exact).max())

    def _measure(self, mode: PlainMode | SharedMode) -> np.ndarray:
        if self._backbone.head is None:
            return mode.last_hidden([path.tokens for path in self._paths]).numpy()
        return np.stack([scores.log_probs for scores in mode.log_probs(self._paths)])


class _InFloat32(TorchFunctionMode):
    """Widens each operation's inputs as it runs, since a float32 copy of the model may not fit."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        return func(*args, **kwargs)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _HALF:
        return value.float()
    return torch.float32 if isinstance(value, torch.dtype) and value in _HALF else value
