"""A cluster started with `ray start`, and the files that describe one in the cloud."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from tests.batch.jobs import assert_complete, save_rows, written
from tests.processes import eventually, family, free_port, kill, started
from tests.support import ROOT

ROWS = 1500

# `ray start --address` refuses to join while Ray is held to 127.0.0.1.
WORKER = """
import os, signal, sys
os.environ["RAY_AUTH_MODE"] = "token"
from ray._private.node import Node
from ray._private.parameter import RayParams
address = f"127.0.0.1:{sys.argv[1]}"
options = dict(node_ip_address="127.0.0.1", num_cpus=1, dashboard_agent_listen_port=0)
node = Node(RayParams(gcs_address=address, **options), head=False)
print("Ray runtime started")
signal.pause()
"""


@pytest.fixture
def cluster():
    """Two nodes of one CPU each, on 127.0.0.1."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, for sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment |= {"HOME": home, "RAY_TMPDIR": home, "PATH": path, "PYTHONUNBUFFERED": "1"}
        environment["RAY_health_check_period_ms"] = "500"  # notices a lost node 12 s sooner
        subprocess.run(["ray", "get-auth-token", "--generate"], env=environment, check=True)

        @contextmanager
        def node(*command):
            log = Path(home, "log")
            with (
                log.open("w") as file,
                started(command, env=environment, stdout=file) as process,
            ):
                try:
                    eventually(lambda: "Ray runtime started" in log.read_text(), process)
                finally:
                    print(log.read_text())
                yield process

        port, dashboard = free_port(), free_port()
        ports = [f"--port={port}", f"--dashboard-port={dashboard}"]
        ports += [
            f"--{name}-port={free_port()}"
            for name in ("ray-client-server", "dashboard-agent-listen")
        ]
        with (
            node("ray", "start", "--head", "--block", "--num-cpus=1", *ports),
            node(sys.executable, "-c", WORKER, port) as worker,
        ):
            yield SimpleNamespace(environment=environment, dashboard=dashboard, worker=worker)


@pytest.mark.xdist_group("ray")
def test_the_readmes_job_survives_the_loss_of_a_node(cluster, tiny_model, tmp_path, scorer):
    rows, out = save_rows(tmp_path / "rows.parquet", ROWS), tmp_path / "out"
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    [line] = re.findall(r"^ray job submit .*", readme, re.M)
    ours = {
        "http://127.0.0.1:8265": f"http://127.0.0.1:{cluster.dashboard}",
        "/data/rows.parquet": rows,
        "/data/scores": out,
        "HuggingFaceTB/SmolLM2-135M": tiny_model,
    }
    command = [*(ours.get(word, word) for word in shlex.split(line)), "--rows-per-part", 10]

    with started(command, env=cluster.environment, cwd=ROOT) as job:
        eventually(lambda: len(written(out)) >= 10, job)
        node = family(cluster.worker)
        titles = [" ".join(process.cmdline())[:80] for process in node]
        assert any("ScorerActor" in title for title in titles)
        assert not any("_Attempts" in title for title in titles)  # it cannot be replaced
        kill(node)
        assert len(written(out)) < ROWS // 10
        log, _ = job.communicate(timeout=300)
    assert job.returncode == 0, log
    assert re.search(r"^1,500 of 1,500 rows, [\d,.]+ rows/s", log, re.M)
    assert_complete(out, scorer, ROWS)


def test_cluster_yaml_is_valid_pinned_and_closed():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    commands = " ".join(" ".join(config[key]) for key in config if key.endswith("_commands"))
    assert "--dashboard-host=127.0.0.1" in commands
    assert "0.0.0.0" not in commands and "latest" not in commands + config["docker"]["image"]
    [install] = config["setup_commands"]
    assert all("==" in package for package in install.split()[2:])
    head, worker = config["available_node_types"].values()
    assert "GPU" not in head["resources"] and worker["min_workers"] < worker["max_workers"]
