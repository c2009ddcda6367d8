"""Starting the endpoint: from the command line's flags, and from the files in serve/."""

import runpy
import socket
from types import SimpleNamespace

import pytest
import torch

from prefixscore import UsageError
from prefixscore._cli.commands import serve as command
from prefixscore._http.options import API_KEY_VARIABLE
from tests.support import ROOT


def test_the_builder_reads_text_arguments_and_refuses_unknown_ones():
    from prefixscore.serve import build

    application = runpy.run_path(ROOT / "serve" / "app.py")["app"]
    assert type(application) is type(build({"model": "any", "trace": "true", "max_queue": "4"}))
    with pytest.raises(UsageError, match="max_qeue"):
        build({"model": "any", "max_qeue": 4})
    with pytest.raises(ValueError, match="--max-queue must be at least 1"):
        build({"model": "any", "max_queue": "0"})


def test_a_wrong_call_is_refused_before_ray_starts(cli, tiny_model, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in [
            (["--model", tiny_model, "--port", taken.getsockname()[1]], "already in use"),
            (["--model", tmp_path / "missing", "--port=0"], "no such folder"),
            (["--model", tiny_model, "--model", tiny_model], "given twice"),
            (["--model", tiny_model, "--head", tmp_path, "--port=0"], "prefixscore fit"),
        ]:
            result = cli("serve", *arguments)
            assert (result.status, result.err.count("\n")) == (2, 1)
            assert words in result.err


ACCESS = pytest.mark.parametrize(
    ("host", "key", "no_key", "is_allowed"),
    [
        ("0.0.0.0", "", False, False),
        ("::", " ", False, False),
        ("", "", False, False),
        ("192.0.2.1", "", False, False),
        ("0.0.0.0", "sesame", False, True),
        ("0.0.0.0", "", True, True),
        ("127.0.0.2", "", False, True),
        ("localhost", "", False, True),
    ],
)


def stop_here(*arguments):
    raise UsageError("it was allowed")


@ACCESS
def test_an_outside_address_needs_a_key(cli, monkeypatch, host, key, no_key, is_allowed):
    monkeypatch.setenv(API_KEY_VARIABLE, key)
    monkeypatch.setattr(command, "_free_address", stop_here)  # so that nothing ever listens
    run = cli("serve", "--model", "any", "--host", host, *["--no-key"] * no_key)
    assert run.status == 2 and ("it was allowed" if is_allowed else "--no-key") in run.err


@ACCESS
def test_so_does_the_address_of_a_serve_config(monkeypatch, host, key, no_key, is_allowed):
    from prefixscore._cluster import serving

    application = serving.build({"model": "any", "no_key": str(no_key)})
    controller = SimpleNamespace(http_config=SimpleNamespace(host=host))
    monkeypatch.setattr(serving, "_get_global_client", lambda: controller)
    monkeypatch.setattr(serving, "settle", stop_here)
    monkeypatch.setenv(API_KEY_VARIABLE, key)  # on the replica's node only
    [endpoint] = application._bound_deployment.init_args
    [replica] = serving.Replica.__bases__[:1]
    with pytest.raises(UsageError, match="it was allowed" if is_allowed else "no_key"):
        replica(endpoint)


def test_a_proxy_that_is_too_slow_gets_one_plain_message(shared_ray, cli, tiny_model, monkeypatch):
    from ray import serve

    monkeypatch.setattr("prefixscore._cluster.serving._SECONDS_FOR_THE_PROXY", 0.001)
    try:
        run = cli("serve", "--model", tiny_model, "--port=0")
    finally:
        serve.shutdown()
    assert run.status == 1 and "the server did not start: HTTP proxies not available" in run.err


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")
def test_a_replica_without_cuda_gets_one_plain_message(shared_ray, cli, tiny_model):
    from ray import serve

    run = cli("serve", "--model", tiny_model, "--port=0")
    *progress, message = run.err.splitlines()
    assert run.status == 2 and len(progress) == 1, run.err
    assert "finds no CUDA device" in message and "--device cpu" in message
    assert not serve.status().proxies  # a cluster that it joined is left without Serve
