import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance


@pytest.fixture(scope="module")
def schema(client):
    return schemathesis.openapi.from_asgi("/openapi.json", client.app)


@pytest.mark.parametrize("mode", [GenerationMode.POSITIVE, GenerationMode.NEGATIVE])
@pytest.mark.parametrize("route", ["/api/score", "/api/evaluate", "/v1/systemone"])
def test_generated_requests_get_no_500_and_a_reply_that_fits_the_schema(schema, route, mode):
    @settings(max_examples=20, suppress_health_check=list(HealthCheck))
    @given(schema[route]["POST"].as_strategy(generation_mode=mode))
    def check(case):
        if isinstance(case.body, dict) and isinstance(case.body.get("model"), str):
            del case.body["model"]  # a random name would only ever reach the 404
        case.call_and_validate(checks=[not_a_server_error, response_schema_conformance])

    check()
