"""Keeping track of actors whose handles only Ray Data has."""

import uuid
from contextlib import suppress

import ray


class Crew:
    """Actors that end together. Otherwise each keeps its GPU while any traceback has its handle."""

    def __init__(self) -> None:
        self._prefix = f"prefixscore-{uuid.uuid4().hex}-"

    def enrol(self) -> dict[str, str]:
        """The options for one more actor."""
        return {"name": self._prefix + uuid.uuid4().hex}

    def members(self) -> list[str]:
        """The names of those that are running, or that wait to."""
        return [name for name in ray.util.list_named_actors() if name.startswith(self._prefix)]

    def __enter__(self) -> "Crew":
        return self

    def __exit__(self, *_: object) -> None:
        for name in self.members():
            with suppress(ValueError):  # it has just ended
                ray.kill(ray.get_actor(name))
