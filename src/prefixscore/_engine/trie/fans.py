"""What goes into the engine and what comes out. Free of torch, so that tasks import quickly."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.trie.pictures import Picture
from prefixscore._engine.trie.ragged import (
    Flags,
    Indices,
    Ragged,
    Tokens,
    common_prefix,
    offsets_of,
)

Compile = Literal["auto", "on", "off"]
Taps = tuple[float, ...]
"""Layers to read besides the final state, as shares of the model's depth. With any, hidden states
are read at every token of a branch, and otherwise at its last."""
TOKENS_THAT_REPAY_COMPILING = 5_000_000
"""For one GPU, and much the same for small and large models."""


@dataclass(frozen=True, slots=True, eq=False)
class Fan:
    """Token paths with one start, held once: each path is `stem` and then one of `branches`.

    The branches' tokens are the ones that are scored, so neither they nor the stem may be empty.
    """

    stem: Tokens
    branches: Ragged
    last_is_fed: bool = True
    """Whether a path's last token counts in its length, on which some rotary embeddings depend."""
    pictures: Sequence[Picture] = ()
    """Those whose numbers are among its tokens. Every path has all of them."""

    @classmethod
    def to_last(cls, tokens: Tokens, pictures: Sequence[Picture] = ()) -> "Fan":
        """One path, which is read only at its end. It may have just one token."""
        return cls.of_path(tokens, max(1, len(tokens) - 1), pictures)

    @classmethod
    def of_path(cls, tokens: Tokens, start: int, pictures: Sequence[Picture] = ()) -> "Fan":
        """One path, which is scored from `start` on."""
        return cls(tokens[:start], Ragged.of([tokens[start:]]), pictures=pictures)

    @property
    def size(self) -> int:
        """The tokens that it holds in memory."""
        return len(self.stem) + len(self.branches.values)

    @property
    def path_tokens(self) -> int:
        return len(self.stem) * len(self.branches) + len(self.branches.values)

    @property
    def longest(self) -> int:
        return len(self.stem) + self.branches.longest

    def paths(self) -> list[Tokens]:
        return [np.concatenate([self.stem, branch]) for branch in self.branches]

    def new_stem(self, beside: Iterable["Fan"]) -> int:
        """How many of its stem's tokens are not in a forest that holds the fans `beside`."""
        shared = (common_prefix(self.stem, other.stem) for other in beside)
        return len(self.stem) - max(shared, default=0)

    def cost(self, beside: Iterable["Fan"] = ()) -> int:
        """The most tokens that it adds to such a forest. A path's last token is never fed."""
        return max(1, self.new_stem(beside) + len(self.branches.values) - len(self.branches))


@dataclass(frozen=True, slots=True)
class Contest:
    """Branches that compete, of which only the `keep` with the highest totals are wanted."""

    fan: Fan
    keep: int
    margin: float = 0.0
    """A branch that comes this close to the last of those is finished too."""
    handicaps: NDArray[np.float64] | None = None
    """What to take from each branch's total before they are compared."""


@dataclass(frozen=True, eq=False)
class BranchScores:
    """The results of some fans, branch after branch."""

    lengths: Indices
    log_probs: NDArray[np.float64]
    """For each token of each branch."""
    greedy: Flags
    """For each token, whether it was the model's top token."""
    finished: Flags
    """For each branch. It is false where a search ruled the branch out before its end."""
    top: np.ndarray
    """[tokens, 2, N]: the log-probabilities and ids of the N likeliest tokens in each place."""

    @cached_property
    def offsets(self) -> Indices:
        return offsets_of(self.lengths)

    def totals(self) -> NDArray[np.float64]:
        with np.errstate(invalid="ignore"):
            return np.add.reduceat(self.log_probs, self.offsets[:-1])


@dataclass(frozen=True)
class Limits:
    """What a model can read. None means that it names no limit."""

    context: int | None = None
    vocabulary: int | None = None
    placeholders: tuple[int, ...] = ()
    """Ids that stand for an image, a video or a sound, and cannot be read without one."""


@dataclass(frozen=True)
class Method:
    """How a model is run. It is all None for a task that runs no causal model."""

    mode: str | None = None
    """Either "shared" or "plain"."""
    reason: str | None = None
    """It begins with the rung: forest, forked, padded batches, or one path at a time."""
    kernel: str | None = None
    """Either "fused" or "tiled". The other rungs run the model's own attention."""
    fallback: str | None = None
    """Why the fused kernel or compiled layers, which were to run, do not."""
    compiled: bool = False
    eager_reason: str | None = None
    """Why the layers are not compiled."""


@dataclass
class Stats:
    """Running totals of the work asked for and the work done."""

    path_tokens: int = 0
    """Tokens in all paths: what one forward per candidate would compute."""
    computed_tokens: int = 0
    """Tokens that went through the model."""
    cached_tokens: int = 0
    """Tokens that the prefix cache supplied instead."""
    encoded_images: int = 0
    """Images that went through the vision tower."""


def joint_cost(fans: Sequence[Fan]) -> int:
    """About how many tokens the model computes for these fans together."""
    ordered = sorted(fans, key=lambda fan: fan.stem.tobytes())  # neighbours now share most
    return sum(fan.cost(ordered[place - 1 : place]) for place, fan in enumerate(ordered))


def branch_counts(fans: Sequence[Fan]) -> Indices:
    return np.array([len(fan.branches) for fan in fans], np.int64)
