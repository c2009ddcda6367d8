"""What goes into the engine and what comes out. Free of torch, so that tasks import quickly."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]
Indices = NDArray[np.int64]


@dataclass(frozen=True, slots=True)
class Path:
    """A token sequence whose tokens from `start` on are scored; 1 <= start < len(tokens)."""

    tokens: Tokens
    start: int


@dataclass(frozen=True, slots=True)
class PathScores:
    """For each scored token: its log-probability, and whether it was the top token."""

    log_probs: NDArray[np.float64]
    greedy: NDArray[np.bool_]


@dataclass
class Stats:
    """Running totals of the work asked for and the work done."""

    path_tokens: int = 0
    """Tokens in all paths: what one forward per candidate would compute."""
    computed_tokens: int = 0
    """Tokens that went through the model."""
    cached_tokens: int = 0
    """Tokens that the prefix cache supplied instead."""


def common_prefix(a: Tokens, b: Tokens) -> int:
    """The number of leading tokens that `a` and `b` share."""
    length = min(len(a), len(b))
    if length == 0:
        return 0
    differs = a[:length] != b[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
