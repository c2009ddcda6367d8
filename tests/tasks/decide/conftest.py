import pytest

from prefixscore import Scorer
from tests.support import CASES


@pytest.fixture(scope="session")
def agentjev():
    return Scorer(CASES / "decision_tiny")


@pytest.fixture(params=["agentjev", "scorer"], ids=["head", "zero-shot"], scope="session")
def decider(request):
    return request.getfixturevalue(request.param)
