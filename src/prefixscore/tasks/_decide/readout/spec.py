"""What a head knows of each question, apart from its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from prefixscore.tasks._decide.questions import MULTI, Question

_NOISE = 0.1  # scores within this of 0 say little


@dataclass(frozen=True)
class Readout:
    """A classifier for one question, or a ranker for all other questions of a type.

    A classifier gives a state a score for each of its labels. A ranker gives one score to the
    model's hidden state after each option, so it takes options that it has never seen.
    """

    type: str
    question: str | None = None
    labels: Sequence[str] = ()
    mix: float = 1.0
    """The weight of the hidden state after the question. The state's own tokens have the rest."""
    scale: float = 1.0
    bias: float = 0.0
    """Those two turn `evidence` into a logit."""
    thresholds: Sequence[float] = ()
    """For `multi`: one for each label, or a ranker's only one."""

    @property
    def is_ranker(self) -> bool:
        return self.question is None

    @property
    def blocks(self) -> dict[str, float]:
        """The weight of each kind of vector that it reads."""
        return {name: own for name, own in (("state", 1 - self.mix), ("end", self.mix)) if own}

    def evidence(self, scores: np.ndarray) -> np.ndarray:
        """Scores estimate probabilities, but may be negative. This is like their logarithm."""
        if self.type == MULTI:
            return np.arcsinh(scores / _NOISE) - np.arcsinh((1 - scores) / _NOISE)
        return scores if self.is_ranker else np.arcsinh(scores / _NOISE)

    def columns(self, question: Question) -> list[int]:
        """Where each option's score is."""
        if self.is_ranker:
            return list(range(len(question.descriptions)))
        return [self._places[text] for text in question.descriptions]

    def thresholds_for(self, question: Question) -> list[float] | None:
        if self.type != MULTI:
            return None
        return [self.thresholds[0 if self.is_ranker else own] for own in self.columns(question)]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {label: place for place, label in enumerate(self.labels)}


Readouts = Mapping[tuple[str, str | None], Readout]


def by_question(readouts: Sequence[Readout]) -> Readouts:
    return {(readout.type, readout.question): readout for readout in readouts}


def readout_for(readouts: Readouts, question: Question) -> Readout | None:
    return readouts.get((question.type, question.text)) or readouts.get((question.type, None))


def probabilities(kind: str, logits: np.ndarray) -> np.ndarray:
    """Along the last axis. The options of a `multi` question do not compete."""
    with np.errstate(invalid="ignore"):  # a row that overflows fails later
        if kind == MULTI:
            return np.exp(-np.logaddexp(0, -logits))
        shares = np.exp(logits - logits.max(-1, keepdims=True))
        return shares / shares.sum(-1, keepdims=True)
