"""In half precision, every task that picks warns of a pick that could be rounding."""

import warnings
from itertools import combinations

import pytest

from prefixscore import Scorer
from prefixscore.tasks import PairsTask
from tests.support import CASES, save_model
from tests.tasks.test_pairs import classifier

CLOSE = "two best closer than bfloat16's drift"


@pytest.fixture(scope="module", params=["causal", "classifier"])
def half(request, tiny_model, tmp_path_factory):
    if request.param == "classifier":
        tiny_model = save_model(tmp_path_factory.mktemp("head"), classifier(pad_token_id=319))
    return Scorer(tiny_model, dtype="bfloat16")


def test_pairs_with_a_small_margin_are_flagged_and_no_others(half):
    replies = [f" {word}" for word in "abcdefghijklmnopqrstuvwxyz"]
    rows = [
        {"prompt": "It is", "chosen": a, "rejected": b} for a in replies[:8] for b in replies[8:]
    ]
    found = sorted(half(rows, task=PairsTask(no_end_turn=True)), key=lambda row: abs(row["margin"]))
    assert CLOSE in found[0]["warnings"][0] and found[-1]["warnings"] == []


def test_tied_documents_are_flagged(half):
    with pytest.warns(UserWarning, match=CLOSE):
        half.rerank("Which team?", ["billing", "billing"])
    with warnings.catch_warnings(action="error"):
        half.rerank("Which team?", ["billing"])


@pytest.mark.parametrize("with_head", [False, True])
def test_a_decision_names_the_question_that_is_close(with_head, tiny_model):
    half = Scorer(CASES / "decision_tiny" if with_head else tiny_model, dtype="bfloat16")
    pairs = [a + b for a, b in combinations("abcdefghijklmnopqrstuvwxyz", 2)]
    rows = [
        {"state": "Late.", "questions": [{"id": pair, "question": "Well?", "options": list(pair)}]}
        for pair in pairs
    ]
    found = sorted(half(rows, task=half._decider), key=lambda row: row["answers"][0]["margin"])
    [warning], [question] = found[0]["warnings"], found[0]["questions"]
    assert CLOSE in warning and warning.endswith(f"(question {question['id']})")
    assert found[-1]["warnings"] == []
    with pytest.warns(UserWarning, match=CLOSE):
        half.decide("Late.", [question])
