"""Joining the Ray cluster that we were submitted to, or starting a private one that is quiet."""

import contextlib
import logging
import os
import secrets
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

from prefixscore._errors import UsageError, first_line

QUIET_ENVIRONMENT = {
    # Despite its name, this makes 127.0.0.1 the node's address on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",
}


@contextlib.contextmanager
def connected(metrics_port: int | None = None, logical_gpus: int = 0) -> Iterator[bool]:
    """A Ray connection for the block. Yields whether the cluster is private, and ends with it.

    With `logical_gpus`, a private cluster declares that many, whatever the machine has.
    """
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield False
        return
    address = os.environ.get("RAY_ADDRESS", "local")
    private = address in ("", "local")
    os.environ.setdefault("RAY_BACKEND_LOG_LEVEL", "fatal")  # its core writes to our stderr
    # Readers keep pace with the model, instead of first filling half of the object store.
    os.environ.setdefault("RAY_DATA_DOWNSTREAM_CAPACITY_OBJECT_STORE_BUDGET_UTIL_THRESHOLD", "0")
    if private:
        os.environ.update(QUIET_ENVIRONMENT)
        # Its ports unpickle what they are sent, and any user of the machine can reach them.
        os.environ.update(RAY_AUTH_MODE="token", RAY_ENABLE_K8S_TOKEN_AUTH="false")
        if not os.environ.get("RAY_AUTH_TOKEN", "").strip():  # Ray would store one in the home
            os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        os.environ.setdefault("RAY_worker_niceness", "0")  # at Ray's 15, other work starves them

    import ray

    nodes: list[Any] = []
    try:
        with _keeping_sigterm_handler(), _stderr_discarded():
            _start_private(metrics_port, logical_gpus, nodes) if private else _join(address)
        yield private
    finally:
        started = [process for node in nodes for process in _processes_of(node)]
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
    with mock.patch.multiple(
        Node,
        start_api_server=lambda node, **_: nodes.append(node),
        start_monitor=mock.DEFAULT,
        start_log_monitor=mock.DEFAULT,
    ):
        ray.init(
            address="local",
            num_gpus=logical_gpus or None,
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.CRITICAL,
            _metrics_export_port=metrics_port,
        )


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address=address, log_to_driver=False, logging_level=logging.CRITICAL)
    except Exception as error:
        raise UsageError(
            f"cannot join the Ray cluster at RAY_ADDRESS={address}: {first_line(error)}"
        ) from error


@contextlib.contextmanager
def _stderr_discarded() -> Iterator[None]:
    """Ray's core announces itself on the file descriptor. A failure is raised all the same."""
    ours = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(ours, 2)
        os.close(ours)


def _processes_of(node: Any) -> Iterator[Any]:
    """Those that Ray started, and theirs. The program that called us may have others."""
    import psutil

    for _, started in node.live_processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            yield (process := psutil.Process(started.pid))
            yield from process.children(recursive=True)


@contextlib.contextmanager
def _keeping_sigterm_handler() -> Iterator[None]:
    handler = signal.getsignal(signal.SIGTERM)
    yield
    if callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, handler)
