"""The OUTPUT folder. A file appears there whole or not at all."""

import contextlib
import fcntl
import json
import os
import re
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from prefixscore._batch.manifest import Manifest
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._inputs.locations import SHARE_ADVICE, Location

MANIFEST, SUMMARY, SUCCESS = "_manifest.json", "_summary.json", "_SUCCESS"
_JOB_KEY = "prefixscore.job"
_TEMPORARY = re.compile(r"\.prefixscore-[0-9a-f]{32}\.tmp")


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

    def names(self) -> set[str]:
        try:
            return {info.base_name for info in self.location.children()}
        except OSError as error:
            raise UsageError(f"cannot list {self.location}: {first_line(error)}") from error

    def read_manifest(self) -> Manifest | None:
        if self.location.info().is_file or MANIFEST not in self.names():
            return None
        file = self.location / MANIFEST
        with file.fs.open_input_stream(file.path) as stream:
            return Manifest.from_json(stream.read(), str(file))

    def settle_dtype(self, chosen: str | None = None) -> Manifest:
        """The running job's manifest, in which the first dtype to be chosen replaces "half"."""
        if (manifest := self.read_manifest()) is None:
            raise self._gone()
        if chosen and manifest.dtype == "half":
            manifest = replace(manifest, dtype=chosen)
            self.write(MANIFEST, manifest.to_json())
        return manifest

    def read_json(self, name: str) -> Any:
        """None if the file is missing or damaged."""
        with contextlib.suppress(OSError, ValueError), (self.location / name).open() as stream:
            return json.loads(stream.read())

    def size_of_parts(self) -> int:
        parts = (info for info in self.location.children() if info.base_name.startswith("part-"))
        return sum(info.size or 0 for info in parts)

    def read_part(self, manifest: Manifest, part: int) -> pa.Table | None:
        """A finished part; None if it is missing, damaged or another job's."""
        try:
            with self.open_part(manifest, part) as parquet:
                return parquet.read()
        except UsageError:
            return None

    @contextlib.contextmanager
    def open_part(self, manifest: Manifest, part: int) -> Iterator[pq.ParquetFile]:
        file = self.location / part_name(part, manifest.parts)
        try:
            with file.fs.open_input_file(file.path) as source:
                parquet = pq.ParquetFile(
                    source, page_checksum_verification=True, buffer_size=1 << 20, pre_buffer=False
                )
                if (parquet.metadata.metadata or {}).get(
                    _JOB_KEY.encode()
                ) != manifest.job_id.encode():
                    raise UsageError(f"{file} is another job's; run this job's command again")
                yield parquet
        except (OSError, pa.ArrowException) as error:
            raise UsageError(f"{file} is missing or damaged; run its command again") from error

    def write_part(self, manifest: Manifest, part: int, table: pa.Table) -> None:
        if self.location.is_local and not (self.location / MANIFEST).info().is_file:
            raise self._gone()
        sink = pa.BufferOutputStream()
        schema = table.schema.remove_metadata()
        with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
            writer.write_table(table)
            writer.add_key_value_metadata({_JOB_KEY: manifest.job_id})
        self.write(part_name(part, manifest.parts), sink.getvalue())

    def write(self, name: str, data: bytes | pa.Buffer) -> None:
        target = self.location / name
        try:
            if target.is_local:
                self._write_and_rename(target.path, data)
            else:
                with target.fs.open_output_stream(target.path) as stream:  # appears on close
                    stream.write(data)
        except OSError as error:
            raise RunError(
                f"cannot write {target}: {error.strerror or first_line(error)}"
            ) from None

    def remove(self, names: list[str]) -> None:
        present = self.names()
        for name in names:
            if name in present:
                try:
                    self.location.fs.delete_file((self.location / name).path)
                except OSError as error:
                    cause = os.strerror(error.errno) if error.errno else first_line(error)
                    raise UsageError(f"cannot remove {self.location / name}: {cause}") from None

    def remove_job(self, manifest: Manifest) -> None:
        # The manifest goes last, so that whatever a crash leaves is still known to be ours.
        parts = [part_name(part, manifest.parts) for part in range(manifest.parts)]
        self.remove([SUCCESS, SUMMARY, *parts, MANIFEST])

    def remove_temporaries(self) -> None:
        self.remove(list(filter(_TEMPORARY.fullmatch, self.names())))

    def _gone(self) -> UsageError:
        return UsageError(f"{self.location} is gone, or a worker cannot see it; {SHARE_ADVICE}")

    def _write_and_rename(self, path: str, data: bytes | pa.Buffer) -> None:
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


def temporary_name(digits: str) -> str:
    """For a hidden file that goes when the job is done. It takes 32 hexadecimal digits."""
    return f".prefixscore-{digits}.tmp"


def part_name(part: int, parts: int) -> str:
    """Names sort in the parts' order, however many there are."""
    return f"part-{part:0{max(5, len(str(parts - 1)))}}.parquet"
