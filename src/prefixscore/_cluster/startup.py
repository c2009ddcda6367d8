"""Joining the Ray cluster that we were submitted to, or starting a private one that is quiet."""

import contextlib
import logging
import os
import re
import secrets
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

from prefixscore._cluster.forks import ForkServer, fork_server
from prefixscore._errors import RunError, first_line, reworded

QUIET_ENVIRONMENT = {
    # Despite its name, this makes 127.0.0.1 the node's address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}
_WORKERS_IMPORT = (
    "prefixscore._cluster.actor",
    "prefixscore._engine.engine",
    "transformers.modeling_layers",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "ray.data",
    "ray._private.workers.default_worker",
    # Ray leaves these until a worker's first task.
    "pydantic.v1",
    "ray.dag",
    "ray.data._internal.cluster_autoscaler",
    "ray.data._internal.execution.operators.actor_pool_map_operator",
    "ray.data._internal.issue_detection",
    "starlette.datastructures",
)
_FOR_THOSE_IMPORTS = {
    "OMP_WAIT_POLICY": "passive",  # spinning threads take cores from the ones that they wait for
    "OPENBLAS_NUM_THREADS": "1",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_SECONDS_TO_CONNECT = 20

Connect = Callable[..., contextlib.AbstractContextManager[bool]]


@contextlib.contextmanager
def connected(metrics_port: int | None = None, logical_gpus: int = 0) -> Iterator[bool]:
    """A Ray connection for the block. Yields whether the cluster is private, and ends with it.

    With `logical_gpus`, a private cluster declares that many, whatever the machine has.
    """
    with prepared() as connect, connect(metrics_port, logical_gpus) as private:
        yield private


@contextlib.contextmanager
def prepared() -> Iterator[Connect]:
    """Yields `connected`, for later. A private cluster's workers begin their imports now."""
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield lambda *_, **__: contextlib.nullcontext(False)
        return
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # its core writes to our stderr
    # Readers keep pace with the model, instead of first filling half of the object store.
    os.environ.setdefault("RAY_DATA_DOWNSTREAM_CAPACITY_OBJECT_STORE_BUDGET_UTIL_THRESHOLD", "0")
    if (address := os.environ.get("RAY_ADDRESS", "local")) not in ("", "local"):
        yield lambda *_, **__: _joined(address)
        return
    os.environ.update(QUIET_ENVIRONMENT)
    # Its ports unpickle what they are sent, and any user of the machine can reach them.
    os.environ.update(RAY_AUTH_MODE="token", RAY_ENABLE_K8S_TOKEN_AUTH="false")
    if not os.environ.get("RAY_AUTH_TOKEN", "").strip():  # Ray would store one in the home
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, other work starves them
    with fork_server(_WORKERS_IMPORT, **_FOR_THOSE_IMPORTS) as forks:
        yield partial(_private, forks)


@contextlib.contextmanager
def _private(
    forks: ForkServer | None, metrics_port: int | None = None, logical_gpus: int = 0
) -> Iterator[bool]:
    import ray

    nodes: list[Any] = []
    try:
        with _undisturbed(), slim_nodes(forks, with_metrics=metrics_port is not None):
            try:
                _start_private(metrics_port, logical_gpus, nodes)
            except Exception as error:  # Ray raises this very class when it runs out of time
                cause = first_line(error).partition(". ")[0].rstrip(".")
                logs = f". Its logs are in {nodes[0].get_logs_dir_path()}" if nodes else ""
                raise RunError(f"Ray did not start: {cause}{logs}") from error
        yield True
    finally:
        roots = [started.pid for node in nodes for _, started in node.live_processes()]
        started = list(_with_descendants([*roots, *([forks.pid] if forks else [])]))
        ray.shutdown()
        for process in started:  # Ray leaves its agents and workers to notice by themselves
            with contextlib.suppress(Exception):
                process.kill()


def _start_private(metrics_port: int | None, logical_gpus: int, nodes: list[Any]) -> None:
    """Its node is added to `nodes` early, so that a start that is interrupted can be undone."""
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node
    from ray._raylet import Config  # type: ignore[attr-defined]

    # A program that imported Ray before it called us has the settings from before ours.
    ray_constants.ENABLE_RAY_CLUSTER = False
    Config.initialize("")
    if logical_gpus:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # Ray declares no more than this lists
    # Ray starts its dashboard process even when told not to, and that process asks cloud
    # metadata addresses where it runs. Its autoscaler and log relay would have nothing to do.
    with (
        mock.patch.multiple(
            Node,
            start_api_server=lambda node, **_: nodes.append(node),
            start_monitor=mock.DEFAULT,
            start_log_monitor=mock.DEFAULT,
        ),
        # Under `uv run`, Ray would copy the working directory and start each worker through uv.
        mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
    ):
        ray.init(
            address="local",
            num_gpus=logical_gpus or None,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _metrics_export_port=metrics_port,
            _system_config={} if metrics_port else {"enable_metrics_collection": False},
        )


def slim_nodes(
    forks: ForkServer | None, *, with_metrics: bool = False
) -> contextlib.AbstractContextManager[Any]:
    """Nodes that start in this block fork their workers, and start no process before its time."""
    from ray._private import services

    start = services.start_ray_process

    def slimmed(word: str) -> str:
        flag, _, value = word.partition("=")
        if flag == "--python_worker_command" and forks:
            return f"{flag}={subprocess.list2cmdline(forks.launcher)} {value}"
        if flag == "--num_prestart_python_workers":
            return f"{flag}=0"
        if flag == "--dashboard_agent_command" and not with_metrics:
            return f"{word} --minimal"  # as where Ray is installed without its dashboard
        return word

    def start_slim(command: list[str], *more: Any, **options: Any) -> Any:
        return start(list(map(slimmed, command)), *more, **options)

    return mock.patch.object(services, "start_ray_process", start_slim)


@contextlib.contextmanager
def _joined(address: str) -> Iterator[bool]:
    import ray

    # Said now, since stderr is silenced for as long as it takes.
    print(f"Joining the Ray cluster at {address}", file=sys.stderr, flush=True)
    try:
        failure = f"cannot join the Ray cluster at RAY_ADDRESS={address}: "
        with _undisturbed(), reworded(failure, Exception):
            # Ray would try an address where nothing listens for many minutes, deaf to signals.
            if found := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):
                socket.create_connection((found[1], int(found[2])), _SECONDS_TO_CONNECT).close()
            ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
        yield False
    finally:
        ray.shutdown()


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Ray's start replaces our handler of SIGTERM, and its core announces itself on stderr."""
    handler, ours = signal.getsignal(signal.SIGTERM), os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(ours, 2)
        os.close(ours)
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)


def _with_descendants(pids: list[int]) -> Iterator[Any]:
    """Not all of our children, since the program that called us may have others."""
    import psutil

    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            yield (process := psutil.Process(pid))
            yield from process.children(recursive=True)
