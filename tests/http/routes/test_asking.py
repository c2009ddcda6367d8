"""Examples, letters and baselines in a request."""

import pytest
from fastapi.testclient import TestClient

from prefixscore._http.options import ServeOptions
from prefixscore.tasks._decide.questions import Question
from tests.support import CASES, near

STATE, TEAMS = "The parcel is late.", ["billing", "delivery"]
SCORED = {"prompt": "Who?\n{options}\nAnswer:", "candidates": TEAMS}
QUESTIONS = [{"question": "Who?", "options": TEAMS}]
ASKED = {"state": STATE, "questions": QUESTIONS}
ROTATED = {"letters": True, "rotations": "all"}
MANY = [str(n) for n in range(26)]
LONG_CHAT = {"prompt": [{"role": "user", "content": "a"}] * 800, "gold": "billing"}


def test_score_takes_examples_letters_and_a_lettered_baseline(client, scorer):
    examples = [{"prompt": "Paid.\n{options}\nAnswer:", "gold": "billing"}]
    body = SCORED | ROTATED | {"examples": examples, "baseline": "{options}\nAnswer:"}
    reply, expected = client.post("/api/score", json=body).json(), scorer.score(**body)
    for found, score in zip(reply["candidates"], expected, strict=True):
        assert found["probability"] == near(score.probability)
        assert found["baseline_log_prob"] == near(score.baseline_log_prob)
    assert reply["consistency"] == expected.consistency
    assert expected[0].log_prob != near(scorer.score(**body | {"examples": None})[0].log_prob)


@pytest.mark.parametrize(
    "options",
    [{"baseline": "none"}, ROTATED, {"examples": [{"state": "Paid.", "gold": "billing"}]}],
)
def test_evaluate_answers_as_the_scorer_does_with_the_same_options(client, scorer, options):
    [result] = client.post("/api/evaluate", json=ASKED | options).json()["results"]
    [found], [expected] = result["answers"], scorer.decide(STATE, QUESTIONS, **options)
    assert found.keys() == expected.keys()
    assert found["distribution"] == near(expected["distribution"])
    assert found["distribution"] != near(scorer.decide(STATE, QUESTIONS)[0]["distribution"])


def test_the_servers_flags_hold_on_the_routes_that_have_no_such_fields(make_app, scorer):
    flags = ROTATED | {"baseline": "none", "template": "{state} {question}\n{options}"}
    body = {"state": STATE, "questions": {"q": {"type": "noul", "instructions": "Late?"}}}
    with TestClient(make_app(options=ServeOptions(**flags))) as client:
        found = client.post("/v1/systemone", json=body).json()["answers"]["q"]["noul"]
    [expected] = scorer.decide(STATE, [{"type": "boolean", "question": "Late?"}], **flags)
    assert found == near(expected["probability"])


@pytest.mark.parametrize(
    ("route", "body", "status", "words"),
    [
        ("score", SCORED | {"rotations": 2}, 400, "rotations needs letters"),
        ("score", SCORED | {"baseline": "sample"}, 400, "the same labels"),
        ("score", SCORED | {"examples": [{"prompt": "a", "gold": "sales"}]}, 400, "'sales'"),
        ("score", ROTATED | {"prompt": "{options}" * 900, "candidates": MANY}, 413, "characters"),
        ("score", SCORED | {"chat": True, "examples": [LONG_CHAT] * 3}, 400, "2403 messages"),
        ("evaluate", ASKED | {"examples": [{"state": "a"}]}, 400, "has no 'gold'"),
        ("evaluate", ASKED | {"baseline": "sample"}, 422, "baseline"),
        ("evaluate", ASKED | ROTATED | {"model": str(CASES / "decision_tiny")}, 400, "a head"),
        (
            "evaluate",
            ROTATED | {"state": "a" * 60_000, "questions": [{"question": "?", "options": MANY}]},
            413,
            "characters",
        ),
    ],
)
def test_a_request_that_cannot_be_asked_so_is_refused(client, route, body, status, words):
    reply = client.post(f"/api/{route}", json=body)
    assert (reply.status_code, words in reply.text) == (status, True), reply.text


def test_a_question_is_measured_before_its_options_are_written_into_it(client, monkeypatch):
    monkeypatch.setattr(Question, "parts", lambda _: pytest.fail("it was written out"))
    question = {"type": "multi", "question": "{option}" * 9000, "options": ["a" * 9000, "b"]}
    body = {"state": STATE, "questions": [question], "examples": [{"state": "a", "gold": "b"}]}
    assert client.post("/api/evaluate", json=body).status_code == 413
