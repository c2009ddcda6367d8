"""Local paths and object-store URLs, and the data files that an INPUT names."""

import glob
import lzma
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import fs as pafs

from prefixscore._errors import UsageError, first_line
from prefixscore._inputs.stores.access import DeniedError, advice_if_denied
from prefixscore._inputs.stores.buckets import Url

_HIDDEN = re.compile(r"/(?=[._][^/=]*(?:/|$))")  # but _key=value is a partition

COMPRESSIONS = {
    **dict.fromkeys([".gz", ".gzip"], "gzip"),
    **dict.fromkeys([".zst", ".zstd"], "zstd"),
    **dict.fromkeys([".xz", ".lzma"], "xz"),
    ".bz2": "bz2",
    ".lz4": "lz4",
    ".br": "brotli",
}
SHARE_ADVICE = "use s3:// or gs://, or a folder that is mounted at the same path on every node"


@dataclass(frozen=True)
class Location:
    fs: pafs.FileSystem
    path: str
    scheme: str = ""
    pinned: tuple[str, str] = ("", "")
    """On the Hub: the path's start, which names a commit, and that start as the user wrote it."""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.path.replace(*self.pinned, 1)}" if self.scheme else self.path

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}")

    def __getstate__(self) -> tuple[dict[str, Any], int | None]:
        return vars(self), self.info().size if self.scheme == "hf" else None

    def __setstate__(self, state: tuple[dict[str, Any], int | None]) -> None:
        vars(self).update(state[0])
        if state[1] is not None:
            self.fs.handler.fs.learn(self.path, state[1])

    @property
    def is_local(self) -> bool:
        return not self.scheme

    @property
    def suffix(self) -> str:
        """That of its format, in lower case: ".csv" for `a.CSV.gz`."""
        rest, suffix = os.path.splitext(self.path.lower())
        return os.path.splitext(rest)[1] if suffix in COMPRESSIONS else suffix

    def resolved(self) -> str:
        """One name for it, whatever links lead there."""
        return os.path.realpath(self.path) if self.is_local else f"{self.scheme}://{self.path}"

    @contextmanager
    def accessed(self, verb: str) -> Iterator[None]:
        """If its store refuses what the block does, say so in the same words for every store."""
        try:
            yield
        except OSError as error:
            if advice := advice_if_denied(self.scheme, error):
                raise DeniedError(f"cannot {verb} {self}: {advice}") from error
            raise

    def info(self) -> pafs.FileInfo:
        with self.accessed("read"):
            return self.fs.get_file_info(self.path)

    def children(self, *, recursive: bool = False) -> list[pafs.FileInfo]:
        selector = pafs.FileSelector(self.path, allow_not_found=True, recursive=recursive)
        with self.accessed("list"):
            return self.fs.get_file_info(selector)

    def open(self) -> pa.NativeFile:
        """Its bytes, decompressed as its name says."""
        codec = COMPRESSIONS.get(os.path.splitext(self.path.lower())[1])
        if codec == "xz":  # which Arrow lacks
            return pa.PythonFile(lzma.open(self.fs.open_input_stream(self.path)), "r")
        return self.fs.open_input_stream(self.path, compression=codec)

    def stamp(self) -> tuple[int, ...] | None:
        """Its size, and more that changes whenever it does. None if there is no such file."""
        if not (info := self.info()).is_file:
            return None
        # A copy can keep the time of modification, but not that of the last change.
        return info.size, info.mtime_ns or 0, os.stat(self.path).st_ctime_ns if self.is_local else 0


@dataclass(frozen=True)
class InputFile:
    location: Location
    partitions: dict[str, str | None] = field(default_factory=dict)
    """Columns that the path gives, as in `lang=en/part-0.parquet`."""


def parse_location(text: str) -> Location:
    url = Url.parse(text)
    if not url or url.scheme == "file":
        path = unquote(url.path) if url else os.path.expanduser(text)
        return Location(pafs.LocalFileSystem(), os.path.abspath(path))
    if url.scheme == "hf":
        return _on_the_hub(text.removeprefix("hf://").rstrip("/"))
    try:
        return Location(*url.open(), url.scheme)
    except (pa.ArrowException, OSError) as error:
        # Arrow quotes a URL that it cannot parse.
        cause = re.sub(r"(?<=://)\S*@", "", first_line(error))
        raise UsageError(f"cannot open {url}: {cause}") from None


def as_shown(text: str) -> str:
    """A path as it is, and a URL without its credentials."""
    return str(Url.parse(text) or text)


def _on_the_hub(path: str) -> Location:
    """Pinned to a commit, so that every worker reads the same files."""
    from prefixscore._inputs.stores.hub import open_at_a_commit

    try:
        fs, root, written = open_at_a_commit(path)
    except Exception as error:  # the HTTP client's own errors have no common base
        is_hidden = advice_if_denied("hf", error)
        advice = "; if it is private, set HF_TOKEN" if is_hidden else ""
        raise UsageError(f"cannot open hf://{path}: {first_line(error)}{advice}") from None
    return Location(fs, root + path.removeprefix(written), "hf", (root, written))


def find_files(source: Location, output: Location | None) -> list[InputFile]:
    """The files that a file, folder or glob names, in name order, without hidden ones."""
    info = source.info()
    if info.is_file:
        return [InputFile(source)]
    parts = source.path.split("/")
    fixed = len(parts)
    if info.type == pafs.FileType.NotFound:
        fixed = next((i for i, part in enumerate(parts) if glob.has_magic(part)), fixed)
        if fixed == len(parts):
            raise UsageError(f"the input {source} does not exist")

    if output and f"{source}/".startswith(f"{output}/"):
        output = None  # its files are asked for by name
    files = {}
    matches = [info] if fixed == len(parts) else _glob(source)
    for match in matches:  # a folder stands for all the files in it
        is_folder = match.type == pafs.FileType.Directory
        inside = replace(source, path=match.path).children(recursive=True) if is_folder else [match]
        for info in inside:
            location = replace(source, path=info.path)
            hidden = _HIDDEN.search(info.path, len(match.path.rstrip("/")))
            ours = output and str(location).startswith(f"{output}/")
            if not (info.type == pafs.FileType.Directory or hidden or ours):
                partitions = _partitions(info.path.split("/")[fixed:-1])
                files[info.path] = InputFile(location, partitions)
    return [files[path] for path in sorted(files)]


def _glob(source: Location) -> list[pafs.FileInfo]:
    from fsspec.implementations.arrow import ArrowFSWrapper
    from fsspec.utils import glob_translate

    pattern = re.sub(r"(?<=[^/])\*\*+|\*\*+(?=[^/])", "*", source.path)  # fsspec refuses **.csv
    try:  # by default it would skip a folder that it cannot list, and the rows in it
        paths = ArrowFSWrapper(source.fs, skip_instance_cache=True).glob(pattern, on_error="raise")
    except FileNotFoundError:
        return []
    matching = re.compile(glob_translate(pattern)).match

    def only_by_wildcard(path: str) -> bool:
        """Whether it has a hidden name that would match with any other first character."""
        starts = (found.end() for found in _HIDDEN.finditer(path))
        return any(matching(f"{path[:at]}\0{path[at + 1 :]}") for at in starts)

    return source.fs.get_file_info([path for path in paths if not only_by_wildcard(path)])


def _partitions(folders: list[str]) -> dict[str, str | None]:
    pairs = (folder.split("=", 1) for folder in folders if "=" in folder)
    return {
        unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
