"""How far half precision may be from float32, and the warning for a pick that could be rounding."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike


@dataclass(frozen=True, eq=False)
class Drift:
    """Measured on a short text when a model loads. In float32 there is none."""

    dtype: str = "float32"
    token: float = 0.0
    """Nine in ten log-probabilities are this close to float32's."""
    states: np.ndarray | None = None
    """[2, tokens, hidden]: the text's final hidden states in this dtype, and in float32."""

    def through(self, head: Callable[[np.ndarray], np.ndarray]) -> float:
        """The same as `token`, for the values that `head` makes of hidden states."""
        if self.states is None:
            return self.token
        rounded, exact = map(head, self.states)
        return usual_distance(rounded, exact)

    def close_call(self, scores: np.ndarray, errors: np.ndarray | float) -> tuple[str, ...]:
        """A warning, if the two highest `scores` could swap. Each may be off by its error."""
        if len(scores) < 2 or not np.any(errors):
            return ()
        best = np.argsort(-scores, kind="stable")[:2]
        gap = scores[best[0]] - scores[best[1]]
        doubt = np.hypot(*np.broadcast_to(errors, len(scores))[best])
        return (self.warning(gap, doubt),) if gap < doubt else ()

    def of_totals(self, tokens: ArrayLike) -> np.ndarray:
        """The errors of totals over that many tokens, which err independently."""
        return self.token * np.sqrt(tokens)

    def warning(self, gap: float, doubt: float) -> str:
        return (
            f"two best closer than {self.dtype}'s drift: they are {gap:.2g} apart and the drift is "
            f"about {doubt:.2g}, so float32 may pick the other"
        )


def usual_distance(rounded: np.ndarray, exact: np.ndarray) -> float:
    return float(np.quantile(np.abs(rounded - exact), 0.9))
