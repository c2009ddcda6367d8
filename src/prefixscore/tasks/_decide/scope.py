"""The questions that a head was fitted on. On others, its answers look sure and mean little."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from prefixscore._errors import RowError
from prefixscore.tasks._decide.questions import Question
from prefixscore.tasks._decide.readout.spec import Readout

Scope = Mapping[str, Mapping[str, Any]]
"""For each type of question: its `questions`, their `descriptions`, and under `offered` those of
each question. A list is None if it was open: the training rows kept bringing new texts."""

ANY_QUESTION = {"type": "boolean", "question": "Is the parcel late?"}
_MOST_KEPT, _MOST_SEEN_ONCE = 4096, 0.05
_OPTIONS_IN_AN_EXAMPLE = 8


def scope_of(ranked: Iterable[Question], readouts: Iterable[Readout] = ()) -> Scope:
    """From the questions that the rankers were fitted on, and each classifier's own."""
    by_type = defaultdict(list)
    for question in ranked:
        by_type[question.type].append(question)
    scope = {kind: _scope_of_type(alike) for kind, alike in by_type.items()}
    for readout in (readout for readout in readouts if not readout.is_ranker):
        known = scope.setdefault(readout.type, {"questions": [], "descriptions": [], "offered": {}})
        known["offered"][readout.question] = list(readout.labels)
        if known["questions"] is not None:
            known["questions"].append(readout.question)
    return scope


def closed_list(counts: Counter[str]) -> list[str] | None:
    """The share that was seen only once estimates the chance that the next is new (Good-Turing)."""
    once = sum(count == 1 for count in counts.values())
    is_closed = once <= _MOST_SEEN_ONCE * counts.total() and len(counts) <= _MOST_KEPT
    return sorted(counts) if is_closed else None


def parse_scope(stored: Any) -> Scope:
    return {
        kind: {
            "questions": _as_set(lists["questions"]),
            "descriptions": _as_set(lists["descriptions"]),
            "offered": {text: _as_set(own) for text, own in dict(lists.get("offered", {})).items()},
        }
        for kind, lists in dict(stored).items()
    }


def check_scope(scope: Scope | None, questions: Sequence[Question]) -> None:
    """A head that has no scope does not know its questions, and takes any."""
    for question in questions:
        if scope is not None and (new := _first_new(scope, question)):
            raise RowError(
                f"unknown question: the head was not fitted on {new} (question {question.id!r:.60})"
                "; fit one that is, or ask without a head"
            )


def example_question(kind: str, known: Mapping[str, Any]) -> dict[str, Any]:
    """One that is within the scope of that type."""
    text = min(known["questions"] or [ANY_QUESTION["question"]])
    asked, offered = {"type": kind, "question": text}, known["offered"].get(text)
    seen = sorted(offered or known["descriptions"] or ())
    if kind != "boolean":
        listed = seen[:_OPTIONS_IN_AN_EXAMPLE] or ["no", "yes"]
        return asked | {"levels" if kind == "score" else "options": listed}
    if not seen or {"TRUE", "FALSE"} <= set(seen):
        return asked
    return asked | {"criteria": {"false": seen[0], "true": seen[1]}}


def _scope_of_type(questions: list[Question]) -> dict[str, Any]:
    texts = closed_list(Counter(question.text for question in questions))
    offered: dict[str, Counter[str]] = defaultdict(Counter)
    for question in questions:
        offered[question.text].update(question.descriptions)
    return {
        "questions": texts,
        "descriptions": closed_list(
            Counter(text for one in questions for text in one.descriptions)
        ),
        "offered": {text: closed_list(offered[text]) for text in texts or ()},
    }


def _first_new(scope: Scope, question: Question) -> str | None:
    if (known := scope.get(question.type)) is None:
        return f"the type {question.type}"
    if _new([question.text], known["questions"]):
        return f"the text {question.text!r:.80}"
    new = _new(question.descriptions, known["offered"].get(question.text) or known["descriptions"])
    return f"the candidate {new[0]!r:.80}" if new else None


def _as_set(texts: Iterable[str] | None) -> frozenset[str] | None:
    return None if texts is None else frozenset(texts)


def _new(texts: list[str], known: frozenset[str] | None) -> list[str]:
    return [] if known is None else [text for text in texts if text not in known]
