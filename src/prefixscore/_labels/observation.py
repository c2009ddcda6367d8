"""What a row comes to: a pick among candidates, or one number."""

from collections.abc import Mapping
from typing import NamedTuple

from prefixscore._labels.metrics import right_candidates

Pick = int | tuple[int, ...]
"""A candidate's place or, for a `multi` question, the places of all that apply."""


class Offer(NamedTuple):
    """What a pick is made from. Only `decide` has more than the labels."""

    labels: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    question: str = ""
    question_text: str = ""

    @property
    def asked(self) -> dict[str, str]:
        named = {"question": self.question, "question_text": self.question_text}
        return named if self.question else {}


class Observation(NamedTuple):
    row: int
    """In its table."""
    value: float
    """For a pick, its confidence, or 0 in a job that has none."""
    right: bool | None = None
    picked: Pick = 0
    gold: Mapping[int, float] = {}
    """The weight of each candidate that has any."""
    offer: Offer = Offer()

    @property
    def rights(self) -> list[int]:
        return right_candidates(self.gold)

    @property
    def is_multi(self) -> bool:
        return isinstance(self.picked, tuple)

    @property
    def has_gold(self) -> bool:
        """That of a `multi` question may be that no label applies."""
        return bool(self.offer.labels) and self.right is not None

    @property
    def picks(self) -> tuple[int, ...]:
        return self.picked if isinstance(self.picked, tuple) else (self.picked,)

    @property
    def truth(self) -> Pick:
        """Of several right candidates, the picked one if it is among them."""
        if self.right:
            return self.picked
        return tuple(self.rights) if self.is_multi else self.rights[0]

    def text_of(self, pick: Pick) -> str:
        if isinstance(pick, int):
            return self.offer.labels[pick]
        return ", ".join(self.offer.labels[place] for place in pick) or "(no label)"
