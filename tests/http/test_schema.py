import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance


@pytest.fixture(scope="module")
def schema(client):
    return schemathesis.openapi.from_asgi("/openapi.json", client.app)


POSTS = [
    "/api/score",
    "/api/evaluate",
    "/v1/systemone",
    "/v1/decisions",
    "/rerank",
    "/v1/rerank",
    "/v2/rerank",
]
POSTS += ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
ALIASES = ["/v1/rerank", "/v2/rerank"]


def test_these_are_all_the_routes_that_take_a_body(schema):
    paths = schema.raw_schema["paths"]
    assert {path for path in paths if "requestBody" in paths[path].get("post", ())} == set(POSTS)
    for path in (path for path in paths if "get" in paths[path]):
        schema[path]["GET"].Case().call_and_validate(checks=[response_schema_conformance])


@pytest.mark.parametrize("mode", [GenerationMode.POSITIVE, GenerationMode.NEGATIVE])
@pytest.mark.parametrize("route", [route for route in POSTS if route not in ALIASES])
def test_generated_requests_get_no_500_and_a_reply_that_fits_the_schema(schema, route, mode):
    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(schema[route]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            del case.body["model"]  # a random name would only ever reach the 404
        if isinstance(case.body, dict) and "completions" in route:  # or nearly all would be refused
            kept = ("prompt", "messages", "echo", "logprobs", "tools", "chat_template_kwargs")
            case.body = {key: case.body[key] for key in kept if key in case.body} | {
                "max_tokens": 1
            }
        case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

    check()
