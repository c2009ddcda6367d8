"""The fork server, with a script in place of Ray's worker."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from prefixscore._cluster import startup
from prefixscore._cluster.forks import fork_server
from prefixscore._errors import RunError
from tests.batch.jobs import save_rows
from tests.cluster.tasks import CopyIds

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks its workers")

SETUP = "import json; print(json.dumps({'forked': False}))"
WORKER = """
import json, os, sys
print(json.dumps({
    "forked": "library" in sys.modules, "arguments": sys.argv[1:], "environment": dict(os.environ),
    "parent": os.getppid(), "leads_its_group": os.getpgrp() == os.getpid(), "nice": os.nice(0),
}))
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    """Starts a server that imports this code, and gives what a worker says of itself."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("ONLY_THE_SERVERS", "1")
    (setup := tmp_path / "setup.py").write_text(SETUP)
    (worker := tmp_path / "worker.py").write_text(WORKER)

    def run(library="", **context):
        (tmp_path / "library.py").write_text(library)
        command = [sys.executable, setup, worker, "--port=1", "--language=PYTHON"]
        command.append(f"--serialized-runtime-env-context={json.dumps(context)}")
        with fork_server(["renamed", "library"]) as server:
            options = {"env": {"RAY_JOB_ID": "01", "PATH": os.environ["PATH"]}, "timeout": 60}
            said = subprocess.check_output(["nice", *server.launcher, *command], **options)
        assert not psutil.pid_exists(server.pid) and not os.path.exists(server.launcher[-1])
        return json.loads(said) | {"server": server.pid}

    return run


def test_a_fork_has_the_servers_imports_and_all_else_from_its_launcher(launch):
    library = "import os; os.environ['SET_BY_AN_IMPORT'] = 'yes'"
    worker = launch(library, env_vars={"RAY_SERVE_X": "2"}, py_executable=sys.executable)
    assert worker["forked"] and worker["parent"] == worker["server"] and worker["leads_its_group"]
    assert worker["arguments"] == ["--port=1"] and worker["nice"] == min(os.nice(0) + 10, 19)
    expected = {"RAY_JOB_ID": "01", "RAY_SERVE_X": "2", "SET_BY_AN_IMPORT": "yes"}
    assert expected.items() <= worker["environment"].items()
    assert "ONLY_THE_SERVERS" not in worker["environment"]


@pytest.mark.parametrize(
    ("library", "context"),
    [
        ("raise ImportError", {}),
        ("device = open('/dev/zero')", {}),
        ("import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()", {}),
        ("", {"env_vars": {"HF_HUB_OFFLINE": "1"}}),  # which is read on import
        ("", {"py_executable": "uv run"}),
        ("", {"command_prefix": ["cd", "elsewhere", "&&"]}),
    ],
)
def test_where_a_fork_could_differ_the_worker_starts_as_usual(launch, library, context):
    assert not launch(library, **context)["forked"]


def test_the_private_clusters_actors_find_their_libraries_loaded(shared_ray, tiny_model, tmp_path):
    import prefixscore

    class Looking(CopyIds):
        def visit(self, number):  # which itself needs no transformers
            assert "transformers.modeling_utils" in sys.modules
            assert "serve" in psutil.Process().parent().cmdline()

    rows = save_rows(tmp_path / "rows.parquet", 1)
    flags = {"model": tiny_model, "task": Looking(), "device": "cpu"}
    assert prefixscore.run(rows, tmp_path / "out", **flags).rows == 1


def test_a_start_that_runs_out_of_time_gets_one_plain_message(monkeypatch):
    import ray

    def too_slow(**_):
        raise Exception("The current node timed out during startup. This could happen because")

    monkeypatch.setattr(ray, "init", too_slow)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    monkeypatch.setattr("ray._raylet.Config", type("Config", (), {"initialize": len}))
    with pytest.raises(RunError) as failure, startup._private(None):
        pass
    failure.match("^Ray did not start: The current node timed out during startup$")
