"""What a job is waiting for, in words: which resources, and what the cluster has and is doing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.autoscaler.v2.sdk import get_cluster_status

_SECONDS_FOR_AN_ANSWER, _SECONDS_THAT_A_FAILURE_IS_NEWS = 5, 300


class Wait:
    """The job's thread says what it needs, and another asks for the `reason`."""

    def __init__(self) -> None:
        self._needs: tuple[dict[str, float], str] | None = None
        self._advance: str | None = None

    @contextmanager
    def needing(self, room: dict[str, float], kind: str) -> Iterator[None]:
        """During the block, each worker of this `kind` needs `room`."""
        self._needs = room, kind
        try:
            yield
        finally:
            self._needs = self._advance = None

    def note(self, advance: str) -> None:
        """Tasks that queue behind the job's own are short of nothing, as long as those finish."""
        self._advance = advance

    def reason(self) -> str | None:
        advance, needs, self._advance = self._advance, self._needs, None
        if advance or not needs:
            return advance
        try:
            address = ray.get_runtime_context().gcs_address
            return _shortage(get_cluster_status(address, _SECONDS_FOR_AN_ANSWER), *needs)
        except ray.exceptions.RayError:
            return "waiting for the cluster's head node, which does not answer"


def _shortage(status: Any, room: dict[str, float], kind: str) -> str | None:
    demands = status.resource_demands.ray_task_actor_demand
    queued = [request for demand in demands for request in demand.bundles_by_count]
    if not any(_is_the_same(request.bundle, room) for request in queued):
        return None
    total, free = status.total_resources(), status.available_resources()
    needed = " and ".join(_counted(amount, name) for name, amount in room.items())
    present = " and ".join(
        f"{_counted(total.get(name, 0), name)} ({round(free.get(name, 0), 3):g} free)"
        for name in room
    )
    nodes = _counted(len(status.active_nodes) + len(status.idle_nodes), "node")
    return (
        f"waiting for {needed} for {kind}. The cluster has {nodes}, with {present}; {_news(status)}"
    )


def _news(status: Any) -> str:
    coming = len(status.pending_nodes) + sum(launch.count for launch in status.pending_launches)
    news = [f"the autoscaler is starting {_counted(coming, 'node')}"] if coming else []
    since = time.time() - _SECONDS_THAT_A_FAILURE_IS_NEWS
    if any((launch.failed_ts_s or 0) >= since for launch in status.failed_launches):
        # Ray reports no cause, such as a quota or a missing permission, anywhere else.
        news.append("a launch has failed, and Ray's monitor.log on the head says why")
    return "; ".join(news) or "no node is being started"


def _is_the_same(bundle: dict[str, float], room: dict[str, float]) -> bool:
    return all(abs(bundle.get(name, 0) - room.get(name, 0)) < 1e-3 for name in ("CPU", "GPU"))


def _counted(amount: float, noun: str) -> str:
    return f"{amount:g} {noun}{'s' * (amount != 1)}"
