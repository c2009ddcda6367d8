import inspect
import json
import shutil

import pytest
from fastapi.testclient import TestClient

from prefixscore import Scorer, UsageError
from prefixscore._http.options import ServeOptions
from prefixscore._http.routes.score import ScoreBody
from tests.support import near

ROW = {"prompt": "The parcel is", "candidates": [" late", " about billing", " a refund"]}


def test_the_reply_has_localais_fields_and_the_scorers_numbers(client, scorer, tiny_model):
    reply = client.post("/api/score", json=ROW).json()
    expected = scorer.score(**ROW)

    assert (reply["model"], reply["best"], reply["warnings"]) == (tiny_model, expected.best, [])
    assert reply["candidates"] == [
        {
            "log_prob": near(score.log_prob),
            "num_tokens": score.num_tokens,
            "probability": near(score.probability),
            "is_greedy": score.is_greedy,
        }
        for score in expected
    ]
    assert 0 < reply["usage"]["computed_tokens"] < reply["usage"]["path_tokens"]


def test_optional_fields_come_on_request_and_leave_best_alone(client):
    plain = client.post("/api/score", json=ROW).json()
    extras = {"include_token_logprobs": True, "length_normalize": True}
    full = client.post("/api/score", json=ROW | extras).json()

    assert full["best"] == plain["best"]
    for text, scored in zip(ROW["candidates"], full["candidates"], strict=True):
        assert "".join(token["token"] for token in scored["tokens"]) == text
        assert sum(token["log_prob"] for token in scored["tokens"]) == near(scored["log_prob"])
        per_token = scored["log_prob"] / scored["num_tokens"]
        assert scored["length_normalized_log_prob"] == near(per_token)


def test_a_candidate_with_no_tokens_has_log_prob_zero_and_never_wins(client):
    reply = client.post("/api/score", json=ROW | {"candidates": ["", " late"]}).json()
    empty = {"log_prob": 0, "num_tokens": 0, "probability": 0, "is_greedy": None}
    assert (reply["candidates"][0], reply["best"]) == (empty, 1)


def test_top_k_leaves_the_other_candidates_null(client, scorer):
    reply = client.post("/api/score", json=ROW | {"top_k": 1}).json()
    full = scorer.score(**ROW)
    assert [candidate["log_prob"] for candidate in reply["candidates"]] == [
        near(score.log_prob) if index == full.best else None for index, score in enumerate(full)
    ]
    assert [candidate["probability"] for candidate in reply["candidates"]] == [None] * 3


def test_token_ids_are_scored_as_they_are(client, scorer):
    row = {"prompt": [5, 6, 7], "candidates": [[8], [9, 10]]}
    reply = client.post("/api/score", json=row).json()
    found = [candidate["log_prob"] for candidate in reply["candidates"]]
    assert found == near([score.log_prob for score in scorer.score(**row)])


def test_a_later_request_takes_its_prompt_from_the_cache(client):
    row = ROW | {"prompt": "Which team should answer the message? " * 10}
    first, second = (client.post("/api/score", json=row).json()["usage"] for _ in range(2))
    assert second["cached_tokens"] > first["cached_tokens"]
    assert second["computed_tokens"] < first["computed_tokens"] / 2


@pytest.mark.parametrize("name", [None, "", "jev-latest", "jev-preview", "jev-1.13.0"])
def test_the_first_model_is_the_default(client, tiny_model, name):
    assert client.post("/api/score", json=ROW | {"model": name}).json()["model"] == tiny_model


def test_an_unknown_model_is_404_and_the_served_ones_are_listed(client, tiny_model):
    reply = client.post("/api/score", json=ROW | {"model": "other/model"})
    assert reply.status_code == 404
    assert tiny_model in reply.json()["error"]


def test_a_failed_load_is_503_and_traced_and_tried_again(make_app, tiny_model, tmp_path):
    later = str(tmp_path / "later")
    with TestClient(make_app(tiny_model, later)) as client:

        def status():
            return client.get("/api/info").json()["models"][1]["status"]

        assert status() == "not loaded"
        reply = client.post("/api/score", json=ROW | {"model": later})
        assert (reply.status_code, status()) == (503, "failed")
        assert "no such folder" in reply.json()["error"]
        [trace] = client.get("/api/backend-traces").json()
        assert (trace["model"], trace["error"]) == (later, reply.json()["error"])
        assert client.post("/api/score", json=ROW).status_code == 200

        shutil.copytree(tiny_model, later)
        assert client.post("/api/score", json=ROW | {"model": later}).json()["model"] == later
        assert status() == "ready"


def test_the_first_model_must_load(make_app, tmp_path):
    with pytest.raises(UsageError, match="no such folder"):
        make_app(tmp_path / "missing")


def test_chat_and_the_other_options_and_a_byte_order_mark(client, scorer):
    row = {"prompt": [{"role": "user", "content": "Late? " * 300}], "candidates": ["no", "no idea"]}
    options = {
        "chat": True,
        "end_turn": True,
        "system": "Hi",
        "normalize": "char",
        "truncate": "left",
    }
    body = json.dumps(row | options | {"top_logprobs": 2, "temperature": 0}).encode("utf-8-sig")
    reply, scores = (
        client.post("/api/score", content=body).json(),
        scorer.score(**row, **options, top_logprobs=2),
    )
    assert [c["probability"] for c in reply["candidates"]] == near([s.probability for s in scores])
    rivals = reply["candidates"][0]["tokens"][0]["top_logprobs"]
    assert [(r["token"], len(r)) for r in rivals] == [
        (r.token, 3) for r in scores[0].tokens[0].top_logprobs
    ]
    assert reply["warnings"] == [*scores.warnings, "unknown field: 'temperature' was ignored"]
    assert client.post("/api/score", json=row | {"system": "Hi"}).status_code == 400


def test_every_option_of_the_scorer_is_a_field():
    others = set(inspect.signature(Scorer.score).parameters) - set(ScoreBody.model_fields)
    assert others == {"self", "image_root", "max_images", "max_megapixels"}  # the server's to set


@pytest.mark.parametrize("baseline", ["It is", "", r"{prompt} \times"])
def test_a_baseline_is_subtracted(client, scorer, baseline):
    reply = client.post("/api/score", json=ROW | {"baseline": baseline, "token_logprobs": True})
    expected, alone = (
        scorer.score(**ROW, baseline=baseline),
        scorer.score(baseline, ROW["candidates"]),
    )
    assert (reply.json()["best"], reply.json()["warnings"]) == (expected.best, [])
    assert [
        (c["probability"], c["baseline_log_prob"], len(c["tokens"]))
        for c in reply.json()["candidates"]
    ] == [
        (near(score.probability), near(own.log_prob), score.num_tokens)
        for score, own in zip(expected, alone, strict=True)
    ]


def test_a_clients_template_runs_only_where_that_is_allowed(client, make_app, scorer):
    row = ROW | {
        "chat": True,
        "chat_template": "{% for m in messages %}[{{ m.content }}{% endfor %}",
    }
    refused = client.post("/api/score", json=row)
    assert (refused.status_code, "--allow-chat-templates" in refused.text) == (400, True)
    with TestClient(make_app(options=ServeOptions(allow_chat_templates=True))) as allowing:
        found = allowing.post("/api/score", json=row).json()["candidates"]
    assert [c["log_prob"] for c in found] == near([s.log_prob for s in scorer.score(**row)])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"normalise": "char"}, "normalise: there is no such field; did you mean normalize?"),
        ({"candidate_prefix": " "}, "candidate_prefix: this option cannot be set in a request"),
        ({"system": "Hi"}, "system needs chat"),
        ({"top_k": 1, "normalize": "char"}, "top_k cannot be used with normalize"),
    ],
)
def test_an_option_that_cannot_be_followed_is_refused_by_its_field(client, change, message):
    reply = client.post("/api/score", json=ROW | change)
    assert (reply.status_code, reply.json()["error"][: len(message)]) == (400, message)
