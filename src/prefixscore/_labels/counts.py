"""How often each label is picked and is the gold, as sums that add up across parts.

Whether a job's questions and labels recur is known only at its end. So each count is kept in four
views: for each question or for all together, and by the label's text or by its position.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

PICKED, RIGHT, WEIGHT = "picked", "right", "weight"
"""What is counted. Several labels may be right, and their weights add up to 1."""

_MARK, _DROPPED = "#label ", "#too many labels "
_MOST_IN_A_VIEW = 50_000

Label = str | int | tuple[str, ...] | tuple[int, ...]
"""A text or a position. The answer to a `multi` question is a tuple of those."""
Counts = dict[str, dict[str, Counter[Label]]]
"""By what is counted, and then by question."""


class View(NamedTuple):
    by_question: bool
    by_text: bool


_VIEWS = View(True, True), View(True, False), View(False, True), View(False, False)
_DROPPABLE = "0", "1", "2", *(f"{number}{PICKED}" for number in range(len(_VIEWS)))
"""Sets of labels can be many in every view. So picks are dropped apart from gold, which a job's
figures need, and whose last view always stays."""


def count_label(
    what: str, question: str, texts: Sequence[str], at: int | Sequence[int], amount: float = 1
) -> dict[str, float]:
    """Count the candidate `at` that place, or the set of those at several."""
    if isinstance(at, int):
        return dict.fromkeys(_keys(what, question, texts[at], at), amount)
    named = tuple(sorted(texts[place] for place in at))
    return dict.fromkeys(_keys(what, question, named, tuple(sorted(at))), amount)


def bare(texts: Sequence[object]) -> tuple[str, ...]:
    """Outer spaces are dropped, unless they are what tells two candidates apart."""
    return _bare(tuple(map(str, texts)))


def drop_large_views(tally: Counter[str]) -> None:
    """Keeps a quiz's tally small. What is left does not depend on the order of the parts."""
    if len(tally) <= _MOST_IN_A_VIEW and not any(_DROPPED + name in tally for name in _DROPPABLE):
        return
    keys = defaultdict(list)
    for key in tally:
        counted = key.partition(_MARK)[2]
        keys[counted[:1] + PICKED * counted.startswith(f', "{PICKED}"', 1)].append(key)
    for name in _DROPPABLE:
        if _DROPPED + name in tally or len(keys[name]) > _MOST_IN_A_VIEW:
            tally[_DROPPED + name] = 1
            for key in keys[name]:
                del tally[key]


def views_of(sums: Mapping[str, float], what: str) -> Iterator[tuple[View, Counts]]:
    """The finest first. Questions that `what` counts only once, as in a quiz, are taken as one."""
    found: dict[int, Counts] = defaultdict(lambda: defaultdict(lambda: defaultdict(Counter)))
    for key, amount in sorted(sums.items()):
        if key.startswith(_MARK):
            number, counted, question, label = json.loads(f"[{key.removeprefix(_MARK)}]")
            label = tuple(label) if isinstance(label, list) else label
            found[number][counted][question][label] += amount  # type: ignore[assignment]
    for number, counts in found.items():
        lone = [text for text, labels in counts[what].items() if text and labels.total() < 1.5]
        for questions, text in product(counts.values(), lone):
            if text in questions:
                questions[""].update(questions.pop(text))
        if counts[what]:
            yield _VIEWS[number], counts


def label_name(label: Label) -> str:
    if isinstance(label, tuple):
        return " with ".join(map(label_name, label)) or "no label"
    return f"candidate {label}" if isinstance(label, int) else f"{label!r:.60}"


@lru_cache(4096)
def _keys(what: str, question: str, text: Label, place: Label) -> tuple[str, ...]:
    return tuple(
        _MARK + json.dumps([number, what, question * by_question, text if by_text else place])[1:-1]
        for number, (by_question, by_text) in enumerate(_VIEWS)
        if question or not by_question
    )


@lru_cache(256)
def _bare(texts: tuple[str, ...]) -> tuple[str, ...]:
    stripped = tuple(text.strip() for text in texts)
    return stripped if len(set(stripped)) == len(set(texts)) else texts
