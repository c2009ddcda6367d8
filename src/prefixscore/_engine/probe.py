"""The check at load: a small branching forest must give what separate forwards give."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from prefixscore._engine.attention import CannotShareError, Kernel, KeyValue, LayerRule
from prefixscore._engine.backbone import Backbone
from prefixscore._engine.forest import scoring_forest, state_forest
from prefixscore._engine.lanes import Lanes
from prefixscore._engine.memory import Budget
from prefixscore._engine.paths import Fan, Stats
from prefixscore._engine.plain import PlainMode
from prefixscore._engine.precision import HALF, InFloat32, float32_tolerance, half_tolerance
from prefixscore._engine.shared import Run, SharedMode
from prefixscore._errors import first_line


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
        self._fans = [Fan.of_path(row, 1) for row in tokens.astype(np.int32)]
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
            self._backbone,
            _checking(kernel),
            Budget(self._budget),
            Stats(),
            lanes=lanes,
            fewest_in_a_lane=1,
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
        mode = SharedMode(self._backbone, kernel, Budget(2), Stats())
        run = Run(mode, state_forest([Fan.of_path(np.zeros(2, np.int32), 1)]))
        run.compute(np.arange(2))
        return run.held.layers

    @property
    def _is_half(self) -> bool:
        return self._backbone.dtype in HALF

    @cached_property
    def _plain_drift(self) -> float:
        with InFloat32():
            exact = self._measure(PlainMode(self._backbone, Stats()))
        return float(np.abs(self._plain - exact).max())

    def _measure(self, mode: PlainMode | SharedMode) -> np.ndarray:
        fans, headless = self._fans, self._backbone.head is None
        if isinstance(mode, PlainMode):
            found = mode.last_hidden(fans) if headless else mode.score(fans).log_probs
        elif headless:
            found = mode.last_hidden(state_forest(fans))()
        else:
            found = mode.score(scoring_forest(fans))().log_probs
        return np.asarray(found).reshape(len(fans), -1)


def _checking(kernel: Any) -> type[Kernel]:
    """The kernel, which now also checks each layer's rule. That makes it wait for the device."""

    class Checking(kernel):
        def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            kernel.check(rule, query.device)
            return super().__call__(query, key, value, rule)

    return Checking
