"""Starting the endpoint: from the command line's flags, and from the files in serve/."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import yaml

from prefixscore import UsageError
from tests.processes import eventually, free_port
from tests.support import ROOT, near


def test_the_config_runs_under_serve_run(shared_ray, scorer, tiny_model, tmp_path):
    import ray
    from ray import serve

    # Only what this machine lacks is changed: the GPU, the model, and a port known to be free.
    config = yaml.safe_load((ROOT / "serve" / "config.yaml").read_text())
    [application] = config["applications"]
    application["args"]["model"] = [tiny_model]
    application["deployments"][0]["ray_actor_options"]["num_gpus"] = 0
    config["http_options"]["port"] = port = free_port()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    command = [Path(sys.executable).with_name("serve"), "run", tmp_path / "config.yaml"]
    command += ["--address", ray.get_runtime_context().gcs_address, "--non-blocking"]
    row = {"prompt": "The parcel is", "candidates": [" late", " a refund"]}
    try:
        subprocess.run(command, check=True, timeout=120)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:
            eventually(lambda: client.get("/health").status_code == 200)
            reply = client.post("/api/score", json=row).json()
    finally:
        serve.shutdown()
    expected = [score.log_prob for score in scorer.score(**row)]
    assert [candidate["log_prob"] for candidate in reply["candidates"]] == near(expected)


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


def test_a_proxy_that_is_too_slow_gets_one_plain_message(shared_ray, cli, tiny_model, monkeypatch):
    from ray import serve

    monkeypatch.setattr("prefixscore._cluster.serving._SECONDS_FOR_THE_PROXY", 0.001)
    try:
        run = cli("serve", "--model", tiny_model, "--port=0")
    finally:
        serve.shutdown()
    assert run.status == 1 and "the server did not start: HTTP proxies not available" in run.err
