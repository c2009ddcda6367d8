import json
import shlex
import shutil

import pytest
from fastapi.testclient import TestClient

from prefixscore import Scorer, UsageError
from prefixscore._cli.commands.serve import _curl_line
from prefixscore._engine.drift import Drift
from prefixscore._http.options import Endpoint, ServeOptions
from prefixscore._model import ModelOptions
from prefixscore.tasks import DecideTask
from tests.support import CASES, near, read_cases, save_model, tiny_module

CHECKPOINT = str(CASES / "decision_tiny")
STATE = "The parcel is late."
QUESTIONS = [
    {"id": "late", "type": "boolean", "question": "Is it late?"},
    {"id": "team", "question": "Which team?", "options": {"b": "billing", "d": "delivery"}},
    {"id": "urgency", "type": "score", "question": "How urgent?", "levels": ["not", "very"]},
]
ASKED = {"state": STATE, "questions": QUESTIONS}


def assert_served_as(app, scorer, questions=QUESTIONS):
    with TestClient(app) as client:
        asked = {"state": STATE, "questions": questions}
        [result] = client.post("/api/evaluate", json=asked).json()["results"]
        scored = client.post("/api/score", json={"prompt": STATE, "candidates": [" yes"]})
    expected = [near(answer["distribution"]) for answer in scorer.decide(STATE, questions)]
    assert [answer["distribution"] for answer in result["answers"]] == expected
    assert scored.status_code == 200


def test_a_fitted_head_is_served_over_its_own_backbone_only(make_app, cli, tiny_model, tmp_path):
    rows, head = tmp_path / "rows.jsonl", tmp_path / "head"
    labelled = [QUESTIONS[1] | {"gold": "b"}]
    rows.write_text(
        "".join(json.dumps({"state": f"{n} days", "questions": labelled}) + "\n" for n in range(60))
    )
    assert cli("fit", rows, head, "--model", tiny_model, "--no-ray").status == 0
    app = make_app(options=ServeOptions(head=str(head)))
    assert_served_as(app, Scorer(tiny_model, head=head), QUESTIONS[1:2])
    with TestClient(app) as client:
        unseen = client.post("/api/evaluate", json=ASKED)
        [model] = client.get("/api/info").json()["models"]
        line = _curl_line("", Endpoint([ModelOptions(tiny_model)], api_key=None), model)
        _, route, _, body = shlex.split(line)
        assert client.post(route, content=body).json()["head"] == str(head)
    assert (unseen.status_code, "unknown question" in unseen.text) == (400, True)

    other = save_model(tmp_path / "other", tiny_module(seed=1))
    refused = cli("serve", "--model", other, "--head", head, "--port=0")
    assert (refused.status, "was fitted on" in refused.err) == (2, True)


def test_a_heads_examples_are_answered_also_with_own_criteria_and_open_lists(make_app, tmp_path):
    head = shutil.copytree(CASES / "head_v2", tmp_path / "head")  # a format with no checksum
    fitted_on = {
        "boolean": {"questions": ["Late?"], "descriptions": ["early", "late"]},
        "choice": {"questions": None, "descriptions": None},
    }
    stored = json.loads((head / "head.json").read_text())
    (head / "head.json").write_text(json.dumps(stored | {"fitted_on": fitted_on}))
    with TestClient(make_app(CHECKPOINT, options=ServeOptions(head=str(head)))) as client:
        boolean, choice = examples = client.get("/api/info").json()["models"][0]["examples"]
        reply = client.post("/api/evaluate", json={"state": STATE, "questions": examples})
    assert sorted(boolean["criteria"].values()) == ["early", "late"]
    assert (choice["options"], reply.status_code) == (["no", "yes"], 200)


def test_the_options_are_listed_on_request(make_app, tiny_model):
    listing = Scorer(tiny_model, task=DecideTask(list_options=True))
    options = ServeOptions(list_options=True)
    app = make_app(tiny_model, CHECKPOINT, options=options)
    assert_served_as(app, listing)
    with TestClient(app) as client:  # a head beside it has no prompt to list them in
        reply = client.post("/api/evaluate", json=ASKED | {"model": CHECKPOINT})
    assert reply.json()["head"] == "built-in"
    with pytest.raises(UsageError, match="--list-options"):
        make_app(CHECKPOINT, options=options)


def test_an_agentjev_checkpoint_gives_the_reference_distributions(client):
    cases = read_cases("decisions.jsonl")
    requests = [{"state": case["state"], "questions": case["questions"]} for case in cases]
    together = client.post("/api/evaluate", json={"model": CHECKPOINT, "requests": requests}).json()

    for case, request, result in zip(cases, requests, together["results"], strict=True):
        alone = client.post("/api/evaluate", json=request | {"model": CHECKPOINT}).json()
        for answers in (result["answers"], alone["results"][0]["answers"]):
            assert {answer["id"]: answer["distribution"] for answer in answers} == {
                name: pytest.approx(shares, abs=1e-4) for name, shares in case["expected"].items()
            }


def test_such_a_checkpoint_refuses_to_score(client):
    row = {"model": CHECKPOINT, "prompt": "a", "candidates": ["b"]}
    reply = client.post("/api/score", json=row)
    assert reply.status_code == 400
    assert "cannot give log-probabilities" in reply.json()["error"]


def test_a_causal_model_answers_as_the_scorer_does(client, scorer, tiny_model):
    reply = client.post("/api/evaluate", json={"requests": [ASKED | {"id": "a"}, ASKED]}).json()

    assert (reply["api_version"], reply["model"]) == ("agentjev.decision.v1", tiny_model)
    assert [result["id"] for result in reply["results"]] == ["a", "1"]
    expected = scorer.decide(STATE, QUESTIONS)
    for found, answer in zip(reply["results"][1]["answers"], expected, strict=True):
        assert found.keys() == answer.keys()
        assert found["distribution"] == near(answer["distribution"])
    usage = reply["usage"]
    assert usage.pop("wall_ms") > 0
    assert 0 < usage.pop("backbone_input_tokens") < usage.pop("input_path_tokens") / 2
    assert usage == {
        "questions": 6,
        "candidate_paths": 12,
        "shared_prefix_states": 2,
        "shared_prefix_questions": 6,
        "generated_tokens": 0,
    }


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("/api/evaluate", {"questions": QUESTIONS}, "state"),
        ("/api/evaluate", {"state": STATE}, "questions"),
        ("/api/evaluate", ASKED | {"questions": [{"id": "mine", "type": "rank"}]}, "'mine'"),
        ("/api/evaluate", {"requests": [ASKED, ASKED | {"state": " "}]}, "requests.1: bad state"),
        ("/api/evaluate", {"requests": [ASKED], **ASKED}, "either"),
        ("/api/evaluate", {"requests": []}, "requests"),
        ("/api/evaluate", ASKED | {"list_options": True}, "cannot be set in a request"),
        ("/api/evaluate", {"requests": [ASKED | {"question": "So?"}]}, "did you mean questions?"),
        ("/v1/systemone", {"state": STATE, "questions": {"mine": {"type": "box"}}}, "mine.type"),
        ("/v1/systemone", {"state": STATE, "questions": {"mine": {"type": "noul"}}}, "'mine'"),
        ("/v1/systemone", {"state": STATE, "questions": {"mine": {"type": "score"}}}, "criteria"),
    ],
)
def test_a_malformed_request_is_told_what_is_wrong(client, route, body, words):
    reply = client.post(route, json=body)
    assert reply.status_code in (400, 422)
    assert words in reply.json()["error"]


def ask_both_sdks_routes(client, kind, count):
    names = list("abcd"[:count])
    criteria = names if kind == "score" else dict.fromkeys(names)
    typesafe = {"state": STATE, "questions": {"q": {"type": kind, "criteria": criteria}}}
    field, key = ("levels", "label") if kind == "score" else ("choices", "value")
    question = {"type": kind, "instructions": "So?", field: [{key: name} for name in names]}
    return (
        client.post("/v1/systemone", json=typesafe).json(),
        client.post("/v1/decisions", json={"input": STATE, "questions": [question]}).json(),
    )


@pytest.mark.parametrize(
    ("kind", "shares", "expected"),
    [
        ("choice", [0.95, 0.02, 0.01, 0.02], 0.9333),
        ("choice", [0.5, 0.5], 0),
        ("score", [0.1, 0.7, 0.2], 0.55),
        ("score", [0.5, 0, 0.5], 0),
        ("score", [0, 0, 0, 1], 1),
    ],
)
def test_confidence_is_0_for_a_guess_and_1_for_certainty(
    client, monkeypatch, kind, shares, expected
):
    def given(model, requests):
        return [{"answers": [r.questions[0].answer(shares)], "warnings": []} for r in requests]

    monkeypatch.setattr("prefixscore.tasks._decide.task.decide_requests", given)
    typesafe, openai = ask_both_sdks_routes(client, kind, len(shares))
    found = typesafe["answers"]["q"]["confidence"], openai["answers"][0]["confidence"]
    assert found == near((expected, expected))


def test_input_tokens_do_not_depend_on_the_cache(make_app):
    with TestClient(make_app()) as client:
        cold, _, warm = (ask_both_sdks_routes(client, "choice", 2) for _ in range(3))
    assert [r["usage"]["input_tokens"] for r in cold] == [r["usage"]["input_tokens"] for r in warm]
    usage = warm[1]["usage"]
    assert 0 < usage["input_tokens_details"]["cached_tokens"] < usage["input_tokens"]


def test_every_route_with_warnings_passes_on_a_close_call(client, monkeypatch):
    model = client.app.state.first_model.scorer._model
    monkeypatch.setattr(model, "drift", Drift("bfloat16", token=1000.0))
    scored = client.post("/api/score", json={"prompt": STATE, "candidates": [" a", " b"]}).json()
    [evaluated] = client.post("/api/evaluate", json=ASKED).json()["results"]
    ranked = client.post("/rerank", json={"query": "a", "documents": ["a", "b"]}).json()["meta"]
    for reply in (scored, evaluated, ranked, *ask_both_sdks_routes(client, "choice", 2)):
        assert reply["warnings"][0].startswith("two best closer than bfloat16's drift")
