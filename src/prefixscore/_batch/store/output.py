"""The OUTPUT folder. A file appears there whole or not at all."""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs as pafs

from prefixscore._batch.store.manifest import Manifest
from prefixscore._errors import RunError, UsageError, first_line, reworded
from prefixscore._inputs.checksums import is_sealed_parquet, sealed_parquet
from prefixscore._inputs.locations import SHARE_ADVICE, Location

MANIFEST, SUMMARY, SUCCESS = "_manifest.json", "_summary.json", "_SUCCESS"
_JOB_KEY, _NAME_KEY = "prefixscore.job", "prefixscore.name"
_PART = re.compile(r"part-.*\.parquet")
_TEMPORARY = re.compile(r"\.prefixscore-[0-9a-f]{32}\.tmp")
_LIKE_A_FILE = ".csv", ".jsonl", ".parquet", ".trec"


@dataclass(frozen=True)
class OutputFolder:
    location: Location

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Create a local folder and keep other writers out. The lock dies with this process."""
        if self.location.scheme == "hf":
            raise UsageError("OUTPUT cannot be on the Hub; write to a folder, and upload that")
        if not self.location.is_local:
            yield
            return
        try:
            os.makedirs(self.location.path, exist_ok=True)
            folder = os.open(self.location.path, os.O_RDONLY | os.O_DIRECTORY)
        except OSError as error:
            raise UsageError(f"cannot make the folder {self.location}: {error.strerror}") from error
        try:
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"another prefixscore is writing to {self.location}") from None
            except OSError:
                pass  # some network filesystems cannot lock a folder
            yield
        finally:
            os.close(folder)

    def check_not_a_file(self, written: str) -> None:
        """A folder may have such a name if it is `written` with a last slash, or holds a job."""
        location = self.location
        if location.suffix in _LIKE_A_FILE and not (written.endswith("/") or self.read_manifest()):
            name = location.path.rpartition("/")[2]
            raise UsageError(
                f"OUTPUT is a folder of parts, but {location} is named like a file. Run the job "
                f"into a folder, and then: prefixscore export FOLDER {name}"
            )

    def names(self) -> set[str]:
        return {info.base_name for info in self._listing()}

    def read_manifest(self) -> Manifest | None:
        file = self.location / MANIFEST
        with reworded(f"cannot read {file}: ", OSError):
            if self.location.info().is_file or MANIFEST not in self.names():
                return None
            return Manifest.from_json(self._read(MANIFEST), str(file))

    def settle_dtype(self, chosen: str | None = None) -> Manifest:
        """The running job's manifest, in which the first dtype to be chosen replaces "half"."""
        if (manifest := self.read_manifest()) is None:
            raise self._gone()
        if chosen and manifest.dtype == "half":
            manifest = replace(manifest, dtype=chosen)
            self.write(MANIFEST, manifest.to_json())
        return manifest

    def read_json(self, name: str) -> dict[str, Any] | None:
        """None if the file is missing, or is not a JSON object."""
        with contextlib.suppress(OSError, ValueError, RecursionError):
            if isinstance(document := json.loads(self._read(name)), dict):
                return document
        return None

    def size_of_parts(self) -> int:
        parts = (info for info in self._listing() if info.base_name.startswith("part-"))
        return sum(info.size or 0 for info in parts)

    def read_part(self, manifest: Manifest, part: int) -> pa.Table | None:
        """A finished part; None where `open_part` would refuse it."""
        try:
            with self.open_part(manifest, part) as parquet:
                return parquet.read()
        except UsageError:
            return None

    @contextlib.contextmanager
    def open_part(self, manifest: Manifest, part: int) -> Iterator[pq.ParquetFile]:
        """It is refused if it is missing, damaged, another job's, or a copy of another part."""
        name = part_name(part, manifest.parts)
        with self.open_table(name, manifest.job_id, sealed=manifest.has_checksums) as parquet:
            if not (manifest.has_checksums or _starts_in_place(parquet, manifest, part)):
                raise self._refusal(name, "holds the rows of another part")
            yield parquet

    @contextlib.contextmanager
    def open_table(self, name: str, job: str, *, sealed: bool = True) -> Iterator[pq.ParquetFile]:
        """What `write_table` stored for this job under this name, or else `UsageError`."""
        try:
            data = self._read(name)
            parquet = pq.ParquetFile(pa.BufferReader(data), page_checksum_verification=True)
            footer = parquet.metadata.metadata or {}
            if footer.get(_JOB_KEY.encode()) != job.encode():
                raise self._refusal(name, "is damaged, or is another job's")
            if sealed and not is_sealed_parquet(data, footer):
                raise self._refusal(name, "is damaged")
            if sealed and (written_as := footer[_NAME_KEY.encode()].decode()) != name:
                raise self._refusal(name, f"is a copy of {written_as}")
            yield parquet
        except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
            raise self._refusal(name, "is missing or damaged") from error

    def write_part(
        self, manifest: Manifest, part: int, table: pa.Table, notes: Mapping[str, str] = {}
    ) -> None:
        """`notes` go into its footer."""
        if self.location.is_local and not (self.location / MANIFEST).info().is_file:
            raise self._gone()
        name = part_name(part, manifest.parts)
        self.write(
            name, sealed_parquet(table, {**notes, _JOB_KEY: manifest.job_id, _NAME_KEY: name})
        )

    def write_table(self, name: str, job: str, table: pa.Table, **options: Any) -> None:
        self.write(name, sealed_parquet(table, {_JOB_KEY: job, _NAME_KEY: name}, **options))

    def write(self, name: str, data: bytes | bytearray) -> None:
        target = self.location / name
        try:
            if target.is_local:
                self._write_and_rename(target.path, data)
            else:
                with target.accessed("write"), target.fs.open_output_stream(target.path) as stream:
                    stream.write(data)  # it appears on close
        except OSError as error:
            raise RunError(
                f"cannot write {target}: {error.strerror or first_line(error)}"
            ) from None

    def remove(self, names: list[str]) -> None:
        present = self.names()
        for name in names:
            if name in present:
                file = self.location / name
                try:
                    with file.accessed("remove"):
                        file.fs.delete_file(file.path)
                except OSError as error:
                    cause = os.strerror(error.errno) if error.errno else first_line(error)
                    raise UsageError(f"cannot remove {file}: {cause}") from None

    def remove_job(self, manifest: Manifest) -> None:
        # The manifest goes last, so that whatever a crash leaves is still known to be ours.
        self.remove([SUCCESS, SUMMARY, *_part_names(manifest), MANIFEST])

    def stray_parts(self, manifest: Manifest) -> list[str]:
        """Files that a reader would take for parts, but that the job does not have."""
        return sorted(filter(_PART.fullmatch, self.names() - set(_part_names(manifest))))

    def may_replace(self, file: Location) -> bool:
        """Whether a job in this folder could write over the file or remove it, by any path."""
        folder, _, name = file.resolved().rpartition("/")
        is_ours = name in (MANIFEST, SUMMARY) or _PART.fullmatch(name) or _TEMPORARY.fullmatch(name)
        return bool(is_ours) and folder == self.location.resolved()

    def remove_temporaries(self) -> None:
        self.remove(list(filter(_TEMPORARY.fullmatch, self.names())))

    def _listing(self) -> list[pafs.FileInfo]:
        with reworded(f"cannot list {self.location}: ", OSError):
            return self.location.children()

    def _read(self, name: str) -> bytes:
        source = self.location / name
        with source.accessed("read"), source.fs.open_input_file(source.path) as file:
            return file.read()

    def _refusal(self, name: str, fault: str) -> UsageError:
        return UsageError(f"{self.location / name} {fault}; run the job's command again")

    def _gone(self) -> UsageError:
        return UsageError(f"{self.location} is gone, or a worker cannot see it; {SHARE_ADVICE}")

    def _write_and_rename(self, path: str, data: bytes | bytearray) -> None:
        temporary = f"{self.location.path}/{temporary_name(uuid.uuid4().hex)}"
        try:
            with open(temporary, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(temporary)


def _part_names(manifest: Manifest) -> list[str]:
    return [part_name(part, manifest.parts) for part in range(manifest.parts)]


def _starts_in_place(parquet: pq.ParquetFile, manifest: Manifest, part: int) -> bool:
    """A part with no checksum does not say which it is, so its first row must tell."""
    rows = manifest.rows_of(part)
    if parquet.metadata.num_rows != len(rows):
        return False
    if manifest.settings.get("group_prefixes"):
        return True
    origin = list(manifest.columns)[-2:]  # source_file and source_row
    first = next(parquet.iter_batches(1, columns=origin)).to_pylist()[0]
    return tuple(first[name] for name in origin) == manifest.origin_of(rows.start)


def temporary_name(digits: str) -> str:
    """For a hidden file that goes when the job is done. It takes 32 hexadecimal digits."""
    return f".prefixscore-{digits}.tmp"


def part_name(part: int, parts: int) -> str:
    """Names sort in the parts' order, however many there are."""
    return f"part-{part:0{max(5, len(str(parts - 1)))}}.parquet"
