import socket
import threading
from contextlib import contextmanager

import pytest
import uvicorn
from fastapi.testclient import TestClient

from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint, RequestLimits, ServeOptions
from prefixscore._model import ModelOptions
from tests.support import CASES, save_model, tiny_module, tiny_tokenizer


@pytest.fixture(scope="session")
def make_app(tiny_model):
    """Builds the application, without Ray. Its model is the tiny one unless others are given."""

    def make(*models, api_key=None, metrics=None, options=None, **limits):
        served = [ModelOptions(str(model)) for model in models or [tiny_model]]
        options = options or ServeOptions(trace=True)
        return build_app(Endpoint(served, options, RequestLimits(**limits), api_key), metrics)

    return make


@pytest.fixture(scope="session")
def base_model(tmp_path_factory):
    """Other weights than the tiny model's, and no chat template."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    return save_model(tmp_path_factory.mktemp("base"), tiny_module(seed=1), tokenizer)


@pytest.fixture(scope="session")
def listening():
    """Serves an application on 127.0.0.1, and gives its address."""

    @contextmanager
    def listen(app):
        server = uvicorn.Server(uvicorn.Config(app, log_config=None))
        with socket.create_server(("127.0.0.1", 0)) as listener:
            thread = threading.Thread(target=server.run, args=([listener],))
            thread.start()
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/"
            finally:
                server.should_exit = True
                thread.join()

    return listen


@pytest.fixture(scope="session")
def client(make_app, tiny_model, base_model):
    """Serves the tiny model and, on first use, an AgentJev checkpoint and a base model."""
    with TestClient(make_app(tiny_model, CASES / "decision_tiny", base_model)) as client:
        yield client
