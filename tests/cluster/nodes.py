"""A real cluster of two nodes on 127.0.0.1, started as `ray start` does it."""

import os
import re
import secrets
import shlex
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

from tests.processes import eventually, free_port, started
from tests.support import ROOT

HEAD = Path(__file__).with_name("head.py")
# `ray start --address` refuses to join while Ray is held to 127.0.0.1.
WORKER = """
import os, signal, sys
os.environ["RAY_AUTH_MODE"] = "token"
from ray._private.node import Node
from ray._private.parameter import RayParams
port = sys.argv[1]
options = dict(node_ip_address="127.0.0.1", dashboard_agent_listen_port=0)
options |= dict(num_cpus=1, num_gpus=1, include_log_monitor=False)
node = Node(RayParams(gcs_address=f"127.0.0.1:{port}", **options), head=False)
print("Ray runtime started")
signal.pause()
"""


@contextmanager
def two_nodes():
    """Each has one CPU and one logical GPU. Only the head forks its workers."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:  # short, for sockets
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks for cloud metadata
        environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_AUTH")}
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment |= {"HOME": home, "RAY_TMPDIR": home, "PATH": path, "PYTHONUNBUFFERED": "1"}
        environment["RAY_health_check_period_ms"] = "500"  # notices a lost node 12 s sooner
        environment["RAY_worker_niceness"] = "0"  # at Ray's 15, the other tests starve them
        environment["RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S"] = "200"  # or a slow one starts again
        Path(home, ".ray").mkdir()
        Path(home, ".ray", "auth_token").write_text(token := secrets.token_hex(32))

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
        flags = ["--num-cpus=1", "--num-gpus=1", f"--port={port}"]
        flags += ["--no-monitor", "--include-log-monitor=false"]  # two processes that only poll
        flags += [f"--dashboard-port={dashboard}", f"--dashboard-agent-listen-port={free_port()}"]
        with (
            node(sys.executable, "-P", HEAD, "start", "--head", "--block", *flags) as head,
            node(sys.executable, "-c", WORKER, port) as worker,
        ):
            yield SimpleNamespace(
                environment=environment,
                dashboard=dashboard,
                token=token,
                head=head,
                worker=worker,
            )


def readmes_submission(cluster, rows, output, model):
    """The README's `ray job submit` line, for this cluster and these files."""
    readme = (ROOT / "README.md").read_text().replace("\\\n", " ")
    [line] = re.findall(r"^ray job submit .*", readme, re.M)
    ours = {
        "http://127.0.0.1:8265": f"http://127.0.0.1:{cluster.dashboard}",
        "/data/rows.parquet": rows,
        "/data/scores": output,
        "HuggingFaceTB/SmolLM2-135M": model,
    }
    return [ours.get(word, word) for word in shlex.split(line)]
