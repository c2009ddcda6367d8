"""Image files that rows name. Data is not trusted, so a path may lead only into known folders."""

import copy
import hashlib
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar
from urllib.parse import unquote

import pyarrow as pa

from prefixscore._errors import RowError, RunError, UsageError, first_line
from prefixscore._inputs.locations import Location, parse_location
from prefixscore._inputs.scan import Inputs
from prefixscore._table.image_task import ImageTask
from prefixscore._table.task import Task

_Task = TypeVar("_Task", bound=Task[Any])

ANYWHERE = os.sep

Seen = dict[tuple[str, str], str | None]
"""For a folder and a path in one of its rows, the file's SHA-256, or None if it was not read."""


@dataclass(frozen=True)
class ImageFolders:
    by_name: dict[str, Location]
    """An input file in each folder, by the folder's name. For rows with no file, that is ""."""
    root: Location | None
    max_mb: float
    seen: Seen | None = field(default=None, compare=False)
    """If given, each read is noted in it."""

    def __deepcopy__(self, memo: Any) -> "ImageFolders":
        return self  # `asdict` copies a task's fields

    def read(self, path: str, source_file: str | None) -> bytes:
        name = "" if "" in self.by_name else posixpath.dirname(source_file or "")
        if self.seen is None:
            return self._read(name, path)
        self.seen.setdefault((name, path), None)
        data = self._read(name, path)
        self.seen[name, path] = self.seen[name, path] or hashlib.sha256(data).hexdigest()
        return data

    def digest(self, name: str, path: str) -> str | None:
        try:
            return hashlib.sha256(self._read(name, path)).hexdigest()
        except RowError:
            return None

    def _read(self, name: str, path: str) -> bytes:
        file, named = self.by_name.get(name), repr(path[-120:])
        own = [replace(file, path=posixpath.dirname(file.path))] if file else []
        allowed, is_outside = [*own, *filter(None, [self.root])], False
        bases = [folder for folder in allowed if folder.path != ANYWHERE] or allowed
        # Spreadsheets add spaces, and Windows writes backslashes.
        spellings = dict.fromkeys([path, path.strip().replace("\\", "/")])
        for place in filter(None, (_at(base, spelt) for spelt in spellings for base in bases)):
            with _failing_its_row(place, named):
                if not any(_lies_under(place, folder) for folder in allowed):
                    is_outside = True
                elif (info := place.info()).is_file:
                    return self._contents(place, info.size, named)
        folders = " or ".join(map(str, bases))
        if is_outside or not any(_at(base, path) for base in bases):
            raise RowError(
                f"image out of bounds: {named} leads outside {folders}; --image-root allows "
                "another folder"
            )
        raise RowError(f"missing image: there is no file {named} in {folders}")

    def _contents(self, place: Location, size: int, named: str) -> bytes:
        if size > self.max_mb * 2**20:
            sizes = f"{size / 2**20:.3g} MiB, and --max-row-mb is {self.max_mb:g}"
            raise RowError(f"image too large: {named} has {sizes}")
        with place.fs.open_input_file(place.path) as file:
            return file.read(size)


def with_folders(task: _Task, inputs: Inputs | list[Location] | None = None) -> _Task:
    """The task, able to read the images that the rows of `inputs` name, or rows in memory."""
    if not (isinstance(task, ImageTask) and task.may_have_images):
        return task
    if inputs is None and folders_of(task):
        return task
    files = [one.file.location for one in inputs.files] if isinstance(inputs, Inputs) else inputs
    by_name = {posixpath.dirname(str(file)): file for file in files or ()}
    by_name = by_name or {"": parse_location(".") / "rows"}
    root = parse_location(task.image_root) if task.image_root else None
    if root and root.is_local and not os.path.isdir(root.path):
        raise UsageError(f"--image-root: {root} is not a folder")
    return reading_from(task, ImageFolders(by_name, root, task.max_row_mb))


def reading_from(task: _Task, folders: ImageFolders | None) -> _Task:
    copied = copy.copy(task)  # `replace` would check all its options again, for every call
    object.__setattr__(copied, "_folders", folders)
    return copied


def noting_reads(task: _Task, seen: Seen) -> _Task:
    folders = folders_of(task)
    return reading_from(task, replace(folders, seen=seen)) if folders else task


def folders_of(task: Task[Any]) -> ImageFolders | None:
    return getattr(task, "_folders", None)


@contextmanager
def _failing_its_row(place: Location, named: str) -> Iterator[None]:
    """A store that does not answer is no fault of the row, so that stops the job instead."""
    try:
        yield
    except (RowError, UsageError):
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        if isinstance(error, OSError) and not place.is_local:
            raise RunError(f"cannot read {place}: {first_line(error)}") from error
        raise RowError(f"missing image: cannot read {named}: {first_line(error)}") from None


def _at(folder: Location, path: str) -> Location | None:
    """Where a path leads from a folder. None if it is in another kind of store."""
    scheme, is_url, rest = path.partition("://")
    if not is_url:
        if posixpath.isabs(path) and not folder.is_local:
            return None
        return replace(folder, path=posixpath.normpath(posixpath.join(folder.path, path)))
    if scheme != (folder.scheme or "file"):
        return None
    return replace(folder, path=posixpath.normpath(unquote(rest) if folder.is_local else rest))


def _lies_under(place: Location, folder: Location) -> bool:
    return place.resolved().startswith(folder.resolved().rstrip("/") + "/")
