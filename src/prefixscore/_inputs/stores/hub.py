"""Datasets on the Hugging Face Hub, at a cost for each file that is the same however many."""

from functools import cache
from typing import Any

from huggingface_hub import HfApi, HfFileSystem
from pyarrow import fs as pafs


def open_at_a_commit(path: str) -> tuple[pafs.FileSystem, str, str]:
    """A filesystem, the start of `path` with a commit for its revision, and that start as it is."""
    hub = _Indexed(skip_instance_cache=True)
    found: Any = hub.resolve_path(path)
    commit = (
        HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision).sha
    )
    written = path.removesuffix(found.path_in_repo).rstrip("/")
    return (
        pafs.PyFileSystem(pafs.FSSpecHandler(hub)),
        f"{written.partition('@')[0]}@{commit}",
        written,
    )


class _Indexed(HfFileSystem):
    """For paths that name a commit, whose files never change.

    `HfFileSystem` searches a folder's whole listing for each file, and pickles all its listings.
    """

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._index: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _of_this_process, (self.endpoint,)

    def learn(self, path: str, size: int) -> None:
        """Then a worker lists nothing, which spares the Hub's small quota of API calls."""
        self._index[path] = {"name": path, "size": size, "type": "file"}

    def info(self, path: str, *args: Any, **options: Any) -> dict[str, Any]:
        if path not in self._index:
            self._index[path] = super().info(path, *args, **options)
            self._index |= {one["name"]: one for one in self.dircache.get(self._parent(path), ())}
        return self._index[path]


@cache
def _of_this_process(endpoint: str) -> _Indexed:
    return _Indexed(endpoint=endpoint, skip_instance_cache=True)
