"""Reading a stored answer, and judging it by its gold."""

from collections.abc import Sequence
from typing import Any

from prefixscore._labels.metrics import judge
from prefixscore._labels.observation import Pick
from prefixscore._labels.tags import judge_tags
from prefixscore.tasks._decide.questions import MULTI, Answer, Question


def read_answer(question: Question, answer: Answer) -> tuple[list[float], Pick]:
    """Its probabilities in the question's order, and what it picks. It may come from a table."""
    shares = answer["distribution"]
    if isinstance(shares, list):
        shares = {entry["key"]: entry["probability"] for entry in shares}
    predicted = [shares[key] for key in question.keys]
    if question.type == MULTI:
        return predicted, tuple(map(question.keys.index, answer["values"]))
    return predicted, predicted.index(max(predicted))


def judge_answer(
    question: Question, predicted: Sequence[float], picked: Pick, gold: Sequence[float]
) -> dict[str, Any]:
    if isinstance(picked, tuple):
        return judge_tags(question.text, question.descriptions, predicted, picked, gold)
    return judge(question.text, question.descriptions, predicted, gold)
