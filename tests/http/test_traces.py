import pytest
from fastapi.testclient import TestClient

from prefixscore._http.options import ServeOptions
from prefixscore._http.traces import Call, Traces

ROW = {"prompt": "The parcel is late. " * 12, "candidates": [" yes", " no"]}


@pytest.fixture
def traces(client):
    assert client.post("/api/backend-traces/clear").status_code == 204
    return lambda: client.get("/api/backend-traces").json()


def test_calls_and_failures_are_kept_newest_first(client, traces, tiny_model):
    good = client.post("/api/score", json=ROW).json()
    bad = client.post("/api/score", json=ROW | {"candidates": []}).json()

    failure, success = traces()
    assert (failure["status"], failure["error"], failure["results"]) == (422, bad["error"], None)
    assert success.pop("time") == success.pop("timestamp") < failure["time"]
    assert success.pop("duration_ms") == pytest.approx(success.pop("duration") / 1e6, abs=1e-3)
    assert success.pop("id") != failure["id"]
    assert success == {
        "type": "score",
        "model_name": tiny_model,
        "backend": "prefixscore",
        "summary": ROW["prompt"][:200],
        "data": {"candidates": ROW["candidates"], "results": good["candidates"]},
        "route": "/api/score",
        "status": 200,
        "model": tiny_model,
        "prompt": ROW["prompt"][:200],
        "error": None,
        "candidates": ROW["candidates"],
        "results": good["candidates"],
        "truncated": False,
    }


def test_each_call_has_the_type_that_localai_gives_it(client, traces):
    types = {
        "/v1/completions": "llm",
        "/v1/chat/completions": "llm",
        "/v2/rerank": "rerank",
        "/tokenize": "tokenize",
        "/v1/systemone": "score",
        "/api/evaluate": "score",
    }
    for route in types:
        client.post(route, json={})
    assert {trace["route"]: trace["type"] for trace in traces()} == types


def test_a_large_call_is_kept_in_part(client, traces):
    client.post("/api/score", json=ROW | {"candidates": ["a" * 1000] * 100})
    [trace] = traces()
    assert trace["truncated"]
    assert 0 < len(trace["candidates"]) < 100


def test_the_buffer_is_bounded_in_count_and_in_bytes():
    few, many = Traces(2, "model"), Traces(1000, "model")
    for number in range(400):
        for buffer in (few, many):
            buffer.add(
                Call("/api/score", body={"prompt": f"#{number}", "candidates": ["a" * 30000]})
            )
    assert few.as_json().count(b'"prompt":"#') == 2
    assert 7 << 20 < len(many.as_json()) < 9 << 20
    assert b'"#399"' in few.as_json()


def test_nothing_is_kept_unless_asked(make_app):
    with TestClient(make_app(options=ServeOptions())) as client:
        reply = client.get("/api/backend-traces")
    assert reply.status_code == 404
    assert "--trace" in reply.json()["error"]
