import json

import pyarrow as pa
import pytest
from fastapi import APIRouter
from fastapi.testclient import TestClient

ROW = {"prompt": "The parcel is", "candidates": [" late", " a refund"]}
NINE_MIB = b" " * (9 << 20)


def nested(levels):
    """A good row that is `levels` deep."""
    return json.dumps(ROW)[:-1] + f', "extra": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"prompt": None}, 400, "null prompt"),
        ({"prompt": {"a": 1}}, 400, "bad prompt"),
        ({"prompt": "word " * 600}, 400, "context is 512"),
        ({"prompt": "word " * 10**5}, 400, "the prompt has more than 512 tokens"),
        ({"prompt": [1], "candidates": [[10**30]]}, 400, "unknown token"),
        ({"prompt": [1], "candidates": [[5000]]}, 400, "vocabulary"),
        ({"candidates": []}, 422, "candidates"),
        ({"candidates": "yes"}, 422, "candidates"),
        ({"candidates": ["a", {}]}, 400, "candidate 1 is a dict"),
        ({"candidates": [""]}, 400, "empty candidates"),
        ({"candidates": ["a"] * 16385}, 400, "limit is 16384"),
        ({"prompt": "a" * 10**5, "candidates": ["a"] * 1000}, 413, "--max-path-chars"),
        ({"top_k": 0}, 422, "top_k"),
        ({"model": 3}, 422, "model"),
        ({"length_normalize": "yes"}, 422, "length_normalize"),
    ],
)
def test_a_bad_field_is_named(client, change, status, words):
    reply = client.post("/api/score", json=ROW | change)
    assert reply.status_code == status
    assert words in reply.json()["error"]


@pytest.mark.parametrize("route", ["/api/score", "/api/evaluate", "/v1/systemone"])
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"prompt": "\xff"}', 400, "not valid JSON"),
        (rb'{"model": "\ud800"}', 400, "not valid JSON"),
        (b'{"state": [NaN]}', 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        pytest.param(nested(65), 400, "more than 64 deep", id="deep"),
        pytest.param(nested(100_000), 400, "more than 64 deep", id="very deep"),
        pytest.param(NINE_MIB, 413, "8 MiB", id="large"),
    ],
)
def test_a_bad_body_is_refused(client, route, body, status, words):
    reply = client.post(route, content=body)
    assert reply.status_code == status
    assert words in reply.json()["error"]


def test_a_body_at_the_depth_limit_and_with_no_content_type_is_read(client):
    assert client.post("/api/score", content=nested(64)).status_code == 200


def test_a_body_of_undeclared_length_is_capped(client):
    assert client.post("/api/score", content=iter([NINE_MIB])).status_code == 413


@pytest.mark.parametrize("encoding", ["gzip", "zstd"])
def test_a_compressed_body_is_read_up_to_the_limit(client, encoding):
    def status(body):
        headers = {"Content-Encoding": encoding}
        return client.post("/api/score", content=body, headers=headers).status_code

    assert status(pa.compress(json.dumps(ROW).encode(), encoding, asbytes=True)) == 200
    assert status(pa.compress(NINE_MIB, encoding, asbytes=True)) == 413
    assert status(b"not compressed") == 400


def test_an_unknown_route_or_method_gets_a_json_error(client):
    assert client.get("/nowhere").json() == {"error": "Not Found"}
    assert client.get("/api/score").json() == {"error": "Method Not Allowed"}


def test_the_key_guards_every_route_but_health_and_the_page(make_app):
    with TestClient(make_app(api_key="sesame")) as client:
        right = {"Authorization": "Bearer sesame"}
        paths = client.get("/openapi.json", headers=right).json()["paths"]
        guarded = [(m, path) for path in paths for m in paths[path] if path != "/health"]
        assert len(guarded) == 16
        for method, path in [*guarded, ("get", "/openapi.json")]:
            for given in ("", "Bearer wrong", "Basic sesame", b"Bearer s\xe9same"):
                reply = client.request(method, path, headers={"Authorization": given})
                assert (reply.status_code, "API key" in reply.text) == (401, True)
            assert client.request(method, path, headers=right).status_code != 401
        assert [client.get(path).status_code for path in ("/", "/health")] == [200, 200]


def test_a_new_route_gets_the_limits_and_traces_by_being_declared(make_app):
    app, router = make_app(max_body_mb=0.001, max_json_depth=2), APIRouter(prefix="/v9")

    @router.post("/new/{name}", include_in_schema=False)
    def new(name: str, body: dict):
        return {}

    app.include_router(router)
    with TestClient(app) as client:
        bodies = [{}, {"text": "x" * 2000}, {"a": [[[]]]}]
        assert [client.post("/v9/new/x", json=b).status_code for b in bodies] == [200, 413, 400]
        assert client.post("/v9/unknown", content=b"{").status_code == 404
        assert [t["status"] for t in client.get("/api/backend-traces").json()] == [400, 413, 200]
