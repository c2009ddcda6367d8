"""The questions that a head was fitted on. On others, its answers look sure and mean little."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from prefixscore.tasks._decide.questions import Question

Scope = Mapping[str, Mapping[str, Any]]
"""For each type of question, its `questions` and their `descriptions`. Either is None if it was
open: the training rows kept bringing new ones, so a new one is no surprise."""

_MOST_KEPT, _MOST_SEEN_ONCE = 4096, 0.05


def scope_of(questions: Iterable[Question]) -> Scope:
    by_type = defaultdict(list)
    for question in questions:
        by_type[question.type].append(question)
    return {
        kind: {
            "questions": _closed(Counter(one.text for one in alike)),
            "descriptions": _closed(Counter(text for one in alike for text in one.descriptions)),
        }
        for kind, alike in by_type.items()
    }


def parse_scope(stored: Any) -> Scope:
    return {
        kind: {
            name: None if lists[name] is None else frozenset(lists[name])
            for name in ("questions", "descriptions")
        }
        for kind, lists in dict(stored).items()
    }


def outside_scope(scope: Scope, questions: Sequence[Question]) -> Iterator[str]:
    for question in questions:
        cause = f"not what the head was fitted on: in question {question.id!r:.60},"
        if (known := scope.get(question.type)) is None:
            yield f"{cause} the type {question.type} is new to it"
        elif _new([question.text], known["questions"]):
            yield f"{cause} the text {question.text!r:.80} is new to it"
        elif new := _new(question.descriptions, known["descriptions"]):
            yield f"{cause} the candidate {new[0]!r:.80} is new to it"


def _closed(counts: Counter[str]) -> list[str] | None:
    """The share that was seen only once estimates the chance that the next is new (Good-Turing)."""
    once = sum(count == 1 for count in counts.values())
    is_closed = once <= _MOST_SEEN_ONCE * counts.total() and len(counts) <= _MOST_KEPT
    return sorted(counts) if is_closed else None


def _new(texts: list[str], known: frozenset[str] | None) -> list[str]:
    return [] if known is None else [text for text in texts if text not in known]
