"""What a row comes to: a pick among candidates, or one number."""

from collections.abc import Mapping
from typing import NamedTuple

from prefixscore._labels.metrics import right_candidates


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
    picked: int = 0
    gold: Mapping[int, float] = {}
    """The weight of each candidate that has any."""
    offer: Offer = Offer()

    @property
    def rights(self) -> list[int]:
        return right_candidates(self.gold)

    @property
    def truth(self) -> int:
        """Of several right candidates, the picked one if it is among them."""
        return self.picked if self.right else self.rights[0]
