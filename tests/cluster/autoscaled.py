"""A cluster on 127.0.0.1 under Ray's real autoscaler, whose nodes are Ray's fake ones.

Its head, agents, workers and jobs are all forks of one server, which spares most of the imports.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import psutil
from ray import cloudpickle

from prefixscore._cluster import startup
from prefixscore._cluster.forks import fork_server
from tests.processes import commands, eventually, kill, started

ROOT = Path(__file__).parent.parent.parent
HEAD_ID = "f" * 51 + "00000"
_IMPORTS = [*startup._WORKERS_IMPORT, "tests.cluster.preloaded"]


class Cluster:
    def __init__(self, home, forks, environment):
        self.home, self._forks, self._environment = home, forks, environment

    @contextmanager
    def running(self, function, log, **variables):
        """Calls `function` in a process on the head, whose output goes to the file `log`."""
        (call := self.home / "call").write_bytes(cloudpickle.dumps(function))
        command = [*self._forks.launcher, sys.executable, "", __file__, call]
        with (
            log.open("w") as file,
            started(command, env=self._environment | variables, stdout=file) as process,
        ):
            try:
                yield process
            finally:
                print(log.read_text())

    def job(self, function, log, **variables):
        return self.running(function, log, RAY_ADDRESS=self.address, **variables)

    @property
    def address(self):
        return (self.home / "address").read_text()

    def commands(self):
        return commands(psutil.Process(self._forks.pid).children(recursive=True))

    def raise_limit(self, max_workers):
        config = json.loads((file := self.home / "ray_bootstrap_config.yaml").read_text())
        (new := self.home / "new").write_text(json.dumps(config | {"max_workers": max_workers}))
        new.rename(file)

    def allow_launches(self):
        (self.home / "capacity").touch()


@contextmanager
def autoscaled(max_workers, **variables):
    """It has no worker yet, and cannot launch one until `allow_launches`."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:  # short, for sockets
        home = Path(name)
        (home / "ray_bootstrap_config.yaml").write_text(json.dumps(_config(max_workers)))
        variables |= {"HOME": name, "RAY_TMPDIR": name, "HF_HOME": f"{name}/hub"}
        variables |= {"PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]), "HF_HUB_OFFLINE": "0"}
        variables |= {"RAY_BACKEND_LOG_LEVEL": "info", "RAY_worker_niceness": "0"}
        variables["RAY_enable_pipe_based_agent_to_parent_health_check"] = "1"  # forks have another
        environment = {k: v for k, v in os.environ.items() if not k.startswith("AWS_")} | variables
        environment["AWS_EC2_METADATA_DISABLED"] = "true"
        with mock.patch.dict(os.environ, environment, clear=True):
            server = fork_server(_IMPORTS, **startup._FOR_THOSE_IMPORTS)
            forks = server.__enter__()
        cluster = Cluster(home, forks, environment)
        try:
            with cluster.running(lambda: _head(forks), home / "head.log") as head:
                eventually((home / "address").exists, head)
                yield cluster
        finally:
            kill(psutil.Process(forks.pid).children(recursive=True))
            server.__exit__(None, None, None)


def _config(max_workers):
    provider = {"type": "fake_multinode", "launch_multiple": True, "head_node_id": HEAD_ID}
    worker = {"CPU": 2, "object_store_memory": 100 << 20}
    return {
        "cluster_name": "fake",
        "max_workers": max_workers,
        "provider": provider | {"use_node_id_as_ip": True, "disable_node_updaters": True},
        "head_node_type": "ray.head.default",
        "available_node_types": {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            # The cluster's limit is the lower one, which nothing tells a job.
            "worker": {"resources": worker, "node_config": {}, "max_workers": 2 * max_workers},
        },
        "auth": {},
    }


def _head(forks):
    import ray
    from ray._private import services
    from ray._private.node import Node
    from ray.autoscaler._private import providers
    from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider
    from ray.autoscaler.v2 import monitor
    from ray.autoscaler.v2.instance_manager.config import FileConfigReader

    launch = FakeMultiNodeProvider._create_node_with_resources_and_labels

    def once_there_is_capacity(*arguments):
        if not (Path.home() / "capacity").exists():
            raise RuntimeError("InsufficientInstanceCapacity")
        launch(*arguments)

    def forking_agents(command, *more, start=services.start_ray_process, **options):
        forked = f"_agent_command={subprocess.list2cmdline(forks.launcher)} "
        return start(
            [word.replace("_agent_command=", forked) for word in command], *more, **options
        )

    services.start_ray_process = forking_agents
    FakeMultiNodeProvider._create_node_with_resources_and_labels = once_there_is_capacity
    # Ray's wheel lacks the defaults of this provider.
    providers._DEFAULT_CONFIGS["fake_multinode"] = providers._DEFAULT_CONFIGS["aws"]
    monitor.AUTOSCALER_UPDATE_INTERVAL_S = 1
    os.environ.update(RAY_FAKE_CLUSTER="1", RAY_NODE_TYPE_NAME="ray.head.default")
    os.environ.update(RAY_CLOUD_INSTANCE_ID=HEAD_ID, RAY_OVERRIDE_NODE_ID_FOR_TESTING=HEAD_ID)
    settings = {"enable_autoscaler_v2": True, "enable_metrics_collection": False}
    settings |= {"health_check_period_ms": 500}  # notices a lost node 12 s sooner
    absent = dict.fromkeys(["start_api_server", "start_monitor", "start_log_monitor"], mock.DEFAULT)
    with startup.slim_nodes(forks), mock.patch.multiple(Node, **absent):
        options = {"num_cpus": 0, "object_store_memory": 100 << 20, "_system_config": settings}
        address = ray.init("local", **options).address_info["gcs_address"]
        config = json.loads((file := Path.home() / "ray_bootstrap_config.yaml").read_text())
        config["provider"]["gcs_address"] = address
        file.write_text(json.dumps(config))
        autoscaler = monitor.AutoscalerMonitor(address, FileConfigReader(file))
        (Path.home() / "new").write_text(address)
        (Path.home() / "new").rename(Path.home() / "address")
        autoscaler.run()


if __name__ == "__main__":
    cloudpickle.loads(Path(sys.argv[1]).read_bytes())()
