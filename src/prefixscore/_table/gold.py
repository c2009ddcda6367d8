"""Which candidate a gold value names. One format is chosen for a whole input, from its tallies."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, get_args

from prefixscore._errors import RowError
from prefixscore._text.messages import parse_nested

GoldFormat = Literal["auto", "text", "index", "one-based", "letter", "flags"]
FORMATS: tuple[str, ...] = get_args(GoldFormat)[1:]  # of those that fit equally, the first wins
GOLD_FORMAT_HELP = "How gold names a candidate. auto takes the one format that fits the most rows."

_NUMBER = re.compile(r"[-+]?\d{1,18}(\.\d*)?")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_TRUTHS = {"true": ("true", "yes"), "false": ("false", "no")}
_Z = 1.959963984540054  # of a 95% interval


def readings(gold: object, candidates: Sequence[object]) -> dict[str, list[int]]:
    """For each format that fits, the indexes of the right candidates.

    The value is read from its text, so that CSV and Parquet cannot disagree.
    """
    text, count = "" if gold is None else str(gold).strip(), len(candidates)
    found = {"text": _named(text, [str(candidate).strip() for candidate in candidates])}
    number = _number(text)
    if text.lower() in _TRUTHS and not found["text"]:
        found["index"] = [int(text.lower() == "true")]
    elif number is not None and number.is_integer():
        found |= {"index": [int(number)], "one-based": [int(number) - 1]}
    elif letter := _LETTER.fullmatch(text):
        found["letter"] = [ord(letter[1].upper()) - ord("A")]
    elif text.startswith(("[", "(")):
        found["flags"] = _flagged(text, count)
    return {name: right for name, right in found.items() if right and 0 <= right[0] < count}


def parse_numbers(text: str) -> Any:
    """A list of numbers or truths as JSON, Python or NumPy writes it, the last with no commas."""
    return parse_nested(re.sub(r"(?<=[\w.])\s+(?=[\w-])", ",", text), "")


def chosen_formats(asked: str, fits: Mapping[str, float]) -> list[str]:
    """The format to use, and after it another that ties with `text`, which is then in doubt."""
    if asked != "auto":
        return [asked]
    most = max(fits.get(name, 0) for name in FORMATS)
    tied = [name for name in FORMATS if fits.get(name, 0) == most]
    return tied[:2] if tied[0] == "text" and most else tied[:1]


def interval(right: float, judged: float) -> tuple[float, float]:
    """Wilson's 95% interval for an accuracy."""
    middle = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (judged - right) / judged + _Z**2 / 4)
    return max(0, middle - spread) / (judged + _Z**2), min(1, (middle + spread) / (judged + _Z**2))


def accuracy_metrics(right: int, judged: int) -> dict[str, float]:
    if not judged:
        return {}
    low, high = interval(right, judged)
    return {
        "accuracy": right / judged,
        "accuracy_low": low,
        "accuracy_high": high,
        "judged": judged,
    }


def accuracy_text(right: int, judged: int) -> str:
    low, high = interval(right, judged)
    return f"{right / judged:.1%} ({right:,} of {judged:,}; 95% interval {low:.1%} to {high:.1%})"


def _named(text: str, candidates: list[str]) -> list[int]:
    if not text or text in candidates:
        return [index for index, own in enumerate(candidates) if text and own == text]
    if words := _TRUTHS.get(text.lower()):
        return [index for index, own in enumerate(candidates) if own.lower() in words]
    if (number := _number(text)) is None:
        return []
    return [index for index, own in enumerate(candidates) if _number(own) == number]


def _number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) else None


def _flagged(text: str, count: int) -> list[int]:
    with suppress(RowError):
        flags = parse_numbers(text)
        is_list = isinstance(flags, list | tuple) and len(flags) == count
        if is_list and all(flag in (0, 1) for flag in flags):
            return [index for index, flag in enumerate(flags) if flag]
    return []
