"""Malformed states, questions and gold."""

import json
from collections import Counter

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefixscore import RowError
from prefixscore._labels.metrics import judge
from prefixscore._labels.summary import question_metrics
from prefixscore.tasks._decide.questions import parse_questions

GOOD = {"id": "good", "type": "boolean", "question": "Late?"}
MALFORMED = [
    ({"type": "rank"}, "its type is 'rank'"),
    ({"question": " "}, "'question' is blank"),
    ({"question": None}, "'question' is missing"),
    ({"options": None}, "'options' is missing"),
    ({"options": "a, b"}, "'options' is text"),
    ({"options": ["a"]}, "2 to 255 options, not 1"),
    ({"options": list(map(str, range(256)))}, "2 to 255 options, not 256"),
    ({"options": ["a", "a"]}, "the description 'a' is used twice"),
    ({"options": [{"x": 1, "y": 2}, {"y": 2, "x": 1}]}, "is used twice"),
    ({"options": {"a": "A", "b": 2}}, "the description of 'b' is a number"),
    ({"options": ["a", "\ud800"]}, "half of a surrogate pair"),
    ({"type": "score", "levels": list(range(256))}, "2 to 255 levels, not 256"),
    ({"type": "score", "levels": {"a": "A", "b": "B"}}, "a score needs a list"),
    ({"type": "boolean", "criteria": {"yes": "Y"}}, "the keys 'true' and 'false'"),
    ({"type": "boolean", "criteria": {"false": "TRUE"}}, "'TRUE' is used twice"),
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.sampled_from(["", "a", "score", "boolean"]),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner, max_size=3)
    ),
    max_leaves=6,
)
FIELDS = ["id", "type", "question", "options", "levels", "criteria", "gold"]


def spoiled(change):
    return {"id": "spoiled", "question": "Which?", "options": ["a", "b"]} | change


@pytest.mark.parametrize(("change", "complaint"), MALFORMED)
def test_a_malformed_question_is_named_and_fails_only_its_row(agentjev, change, complaint):
    cells = [json.dumps([GOOD, spoiled(change)]), json.dumps([GOOD])]
    bad, good = agentjev(pa.table({"state": ["s", "s"], "questions": cells})).to_pylist()
    assert bad["error"].startswith("bad question: question 'spoiled': ")
    assert complaint in bad["error"]
    assert (bad["answers"], good["error"], len(good["answers"])) == (None, None, 1)


@pytest.mark.parametrize(
    ("state", "questions", "complaint"),
    [
        (None, [GOOD], "the state is missing"),
        ("\n", [GOOD], "the state is blank"),
        (3, [GOOD], "the state is a number"),
        ({"photo": {"bytes": b"\x89PNG"}}, [GOOD], "the state holds an image"),
        ("s", [], "no questions"),
        ("s", "[{", "not valid JSON"),
        ("s", GOOD, "expected a list, not an object"),
        ("s", [GOOD, "Late?"], "question '1': expected an object"),
        ("s", [GOOD, GOOD | {"id": ["x"]}], "question '1': its id is an array"),
        ("s", [GOOD, GOOD], "question 'good': its id is used twice"),
        ("s", [GOOD | {"id": "1"}, GOOD | {"id": None}], "question '1': its id is used twice"),
    ],
)
def test_a_malformed_request_says_why(agentjev, state, questions, complaint):
    with pytest.raises(RowError, match=complaint):
        agentjev.decide(state, questions)


@given(st.dictionaries(st.sampled_from(FIELDS), JSON, max_size=2))
def test_any_json_gives_a_distribution_or_a_row_error(change):
    try:
        [question] = parse_questions([spoiled({"gold": 0} | change)])
        assert all(sum(gold) == pytest.approx(1) for gold in question.gold_readings().values())
    except RowError as error:
        assert str(error).startswith(("bad question: question ", "bad gold: question "))


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"gold": "1"}, [0, 1]),
        ({"gold": 1.0}, [0, 1]),
        ({"gold": "1", "options": ["1", "0"]}, [0, 1]),
        ({"gold": {"0": 0.33, "1": 0.66}}, [1 / 3, 2 / 3]),
        ({"gold": False, "type": "boolean"}, [0, 1]),
    ],
)
def test_gold_is_a_key_or_a_distribution(change, expected):
    assert parse_questions([spoiled(change)])[0].gold_readings()["index"] == pytest.approx(expected)


@pytest.mark.parametrize("gold", [None, "c", 3, {}, {"0": 0.5}, {"0": 2, "1": -1}, {"0": "1"}])
def test_other_gold_is_refused(gold):
    with pytest.raises(RowError, match="bad gold: question 'spoiled'"):
        parse_questions([spoiled({"gold": gold})])[0].gold_readings()


def test_quality_of_a_worked_example():
    shares = [
        judge("Q", "ab", [0.85, 0.15], [1, 0]),
        judge("Q", "ab", [0.85, 0.15], [0, 1]),
        judge("Q", "ab", [0.45, 0.55], [0.25, 0.75]),
    ]
    sums = Counter()
    for share in shares:
        sums.update(share)
    quality = question_metrics(sums)
    assert quality["accuracy"] == pytest.approx(2 / 3)
    assert quality["log_loss"] == pytest.approx((0.162519 + 1.897120 + 0.648005) / 3, abs=1e-5)
    assert quality["brier_score"] == pytest.approx((0.045 + 1.445 + 0.08) / 3)
    assert quality["calibration_error"] == pytest.approx((0.7 + 0.2) / 3)
