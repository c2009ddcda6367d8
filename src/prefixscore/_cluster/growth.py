"""Asking the autoscaler for nodes, so that the pool grows to the cluster's limit.

Ray Data asks for twice what it has, in one request. Ray's autoscaler v2 drops all of a request
that does not fit, and tells nobody its limit. So we ask for each missing actor's room by itself,
as a placement group, and give the room back as soon as it comes. Ray Data then starts the actor.
"""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.util import placement_group, placement_group_table, remove_placement_group

_SECONDS_BETWEEN_LOOKS, _SECONDS_FOR_THE_POOL = 1, 5
_MOST_AT_ONCE = 64


def node_to_expect() -> list[dict[str, float]]:
    """The resources of a worker that is yet to start, by the file that `ray up` left on the head.

    It is one with a GPU if there is such a type. The list is empty where there is no such file.
    """
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = json.loads(Path("~/ray_bootstrap_config.yaml").expanduser().read_bytes())
        types = config["available_node_types"].values()
        workers = [kind["resources"] for kind in types if kind.get("max_workers")]
        return sorted(workers, key=lambda node: (not node.get("GPU"), node.get("CPU", 0)))[:1]
    return []


@contextmanager
def growing(room: dict[str, float], missing: Callable[[], int]) -> Iterator[None]:
    """While the block runs, ask for `room` for as many actors as are `missing`."""
    # The earlier autoscaler grants as much of a request as fits.
    if not is_autoscaler_v2(fetch_from_server=True):
        yield
        return
    done = threading.Event()
    asker = threading.Thread(target=_keep_asking, args=(room, missing, done), daemon=True)
    asker.start()
    try:
        yield
    finally:
        done.set()
        asker.join()


def _keep_asking(room: dict[str, float], missing: Callable[[], int], done: threading.Event) -> None:
    groups: list[Any] = []

    def ask_for(count: int) -> None:
        while len(groups) > count:
            remove_placement_group(groups.pop())
        groups.extend(placement_group([room]) for _ in range(count - len(groups)))

    try:
        while not done.wait(_SECONDS_BETWEEN_LOOKS):
            if any(placement_group_table(group)["state"] == "CREATED" for group in groups):
                ask_for(0)  # all of them, or the next would take the same room
                done.wait(_SECONDS_FOR_THE_POOL)
            else:
                ask_for(min(max(missing(), 0), _MOST_AT_ONCE))
    finally:
        ask_for(0)
