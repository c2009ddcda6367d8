"""Which candidates a gold value names, under each format."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Literal, get_args

from prefixscore._errors import UsageError
from prefixscore._text.nested import parsed_if_possible

GoldFormat = Literal["auto", "text", "index", "one-based", "letter", "flags"]
FORMATS: tuple[str, ...] = get_args(GoldFormat)[1:]
LABELS, KEYS = "labels", "keys"
"""Two more formats: the values of --gold-labels, and the keys that a question gives its options."""

_NUMBER = re.compile(r"[-+]?\d{1,18}(\.\d*)?")
_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_TRUTHS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def readings(
    gold: object, candidates: Sequence[object], labels: Sequence[str] | None = None
) -> dict[str, list[int]]:
    """For each format that fits, the indexes of the right candidates.

    The value is read from its text, so that CSV and Parquet cannot disagree.
    """
    text, count = "" if gold is None else str(gold).strip(), len(candidates)
    found = {"text": named(text, candidates)}
    number = _number(text)
    if text.lower() in ("true", "false") and not found["text"]:
        found["index"] = [_TRUTHS[text.lower()]] * (count == 2)
    elif number is not None and number.is_integer():
        found |= {"index": [int(number)], "one-based": [int(number) - 1]}
    elif letter := _LETTER.fullmatch(text):
        found["letter"] = [ord(letter[1].upper()) - ord("A")]
    elif text.startswith(("[", "(")):
        found["flags"] = _flagged(text, count)
    if labels:
        found[LABELS] = named(text, labels)
    offered = {
        name: {str(candidates[i]) for i in right if 0 <= i < count and _is_given(candidates[i])}
        for name, right in found.items()
    }
    return {
        name: [index for index, own in enumerate(candidates) if str(own) in right]  # and twins
        for name, right in offered.items()
        if right
    }


def tag_readings(
    gold: object, count: int, read: Callable[[object], dict[str, list[int]]]
) -> dict[str, list[int]]:
    """The same for gold that names any number of `count` candidates. `read` reads one name."""
    if isinstance(gold, str) and (whole := read(gold)).keys() & {"text", KEYS, LABELS}:
        return whole  # a label may have a comma in it
    if isinstance(gold, str) and gold.lstrip().startswith(("[", "(")):
        gold = parsed_if_possible(gold)
    if isinstance(gold, str):
        lines = csv.reader(gold.splitlines(), skipinitialspace=True)
        gold = [name for line in lines for name in line if name.strip()] or [gold]
    names = list(gold) if isinstance(gold, list | tuple) else [gold]
    each = list(map(read, names))
    found = {}
    for name in (LABELS, KEYS, *FORMATS):
        right = [index for own in each for index in own.get(name, ())]
        if all(name in own for own in each) and len(set(right)) == len(right):
            found[name] = sorted(right)
    flags = [_meaning(str(name).strip()) for name in names]
    if len(flags) == count and set(flags) <= {0, 1}:
        found["flags"] = [index for index, flag in enumerate(flags) if flag]
    return found


def named(gold: object, names: Iterable[object]) -> list[int]:
    """The places of the names that are spelt as `gold` is or, failing that, mean the same."""
    if not (text := "" if gold is None else str(gold).strip()):
        return []
    texts = [str(name).strip() for name in names]
    if text in texts:
        return [index for index, own in enumerate(texts) if own == text]
    meaning = _meaning(text)
    return [index for index, own in enumerate(texts) if _meaning(own) == meaning]


def parse_labels(labels: str | Iterable[object]) -> list[str]:
    """As text, they are one line of CSV."""
    if isinstance(labels, str):
        labels = [label for line in csv.reader(labels.splitlines()) for label in line]
    parsed = [str(label).strip() for label in labels]
    if len(parsed) < 2:
        raise UsageError("--gold-labels takes a value for each candidate, with commas between")
    return parsed


@lru_cache(4096)
def _meaning(text: str) -> float | str:
    """The same for `1`, `1.0`, `True` and `Yes.`, and for texts that differ only in case."""
    folded, number = text.casefold(), _number(text)
    return _TRUTHS.get(folded.rstrip(".!"), folded) if number is None else number


def _is_given(candidate: object) -> bool:
    return candidate not in ("", [])


def _number(text: str) -> float | None:
    return float(text) if _NUMBER.fullmatch(text) else None


def _flagged(text: str, count: int) -> list[int]:
    flags = parsed_if_possible(text)
    fits = isinstance(flags, list | tuple) and len(flags) == count
    if fits and all(flag in (0, 1) for flag in flags):
        return [index for index, flag in enumerate(flags) if flag]
    return []
