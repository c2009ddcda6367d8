"""Options as lettered lines, in one or more cyclic orders."""

from collections.abc import Sequence
from string import ascii_uppercase
from typing import NamedTuple

from prefixscore._errors import RowError, UsageError

OPTIONS = "options"
"""The field of a template that the lines fill."""
Rotations = int | str
"""A number of orders, or "all"."""

_OPENERS = "([\"'*>"


class Order(NamedTuple):
    listing: str
    replies: tuple[str, ...]
    """What is scored for each option, in the options' own order. A blank one has empty text."""


def lettered(options: Sequence[str], rotations: Rotations | None) -> list[Order]:
    """The options' own order comes first, and the others are evenly spaced round the cycle."""
    shown = [place for place, text in enumerate(options) if text.strip()]
    if not shown:
        raise RowError("empty candidates: every option is blank")
    if len(shown) > len(ascii_uppercase):
        raise RowError(f"too many options: there are {len(shown)}, and --letters has only A to Z")
    count, orders = order_count(len(shown), rotations), []
    for shift in (number * len(shown) // count for number in range(count)):
        letters = dict(zip(shown[shift:] + shown[:shift], ascii_uppercase, strict=False))
        lines = (f"{letter}. {options[place].strip()}" for place, letter in letters.items())
        replies = tuple(letters.get(place, "") for place in range(len(options)))
        orders.append(Order("\n".join(lines), replies))
    return orders


def order_count(options: int, rotations: Rotations | None) -> int:
    return options if rotations == "all" else min(int(rotations or 1), options)


def parse_rotations(given: object) -> Rotations:
    if given == "all":
        return "all"
    if not (text := str(given)).isdecimal() or not int(text):
        raise UsageError(f"--rotations takes all or a number from 1 up, not {given!r}")
    return int(text)


def gap_after(prompt: str) -> str:
    """What stands between a plain prompt and a reply of ours: `Answer: A`, but `Answer: (A`."""
    return "" if not prompt or prompt[-1].isspace() or prompt[-1] in _OPENERS else " "
