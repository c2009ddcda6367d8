"""The file that `export` writes. It appears whole, or stays as it was."""

import os
import posixpath
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from pyarrow import fs as pafs

from prefixscore._batch.store.output import MANIFEST, temporary_name
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._inputs.locations import Location
from prefixscore._report.finished import FinishedJob
from prefixscore._report.scratch import scratch_file


def check_target(target: Location, job: FinishedJob) -> None:
    if target.scheme == "hf":
        raise UsageError("FILE cannot be on the Hub; write it here, and upload that")
    path = target.resolved()
    folder, inputs = posixpath.dirname(path), job.manifest.inputs
    read = [own for file in inputs for own in file.get("files", [file["path"]])]
    if path in (map(os.path.realpath, read) if target.is_local else read):
        raise UsageError(f"{target} is an input of that job; give the file another name")
    if folder == job.output.location.resolved() or os.path.exists(f"{folder}/{MANIFEST}"):
        raise UsageError(f"readers would take {target} for a part of a job; put it elsewhere")
    if target.is_local and not os.path.isdir(folder):
        raise UsageError(f"cannot write {target}: there is no folder {folder}")
    if target.is_local and os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot write {target}: it is not a plain file")


@contextmanager
def replacing(target: Location) -> Iterator[BinaryIO]:
    if not target.is_local:  # a store would keep whatever a stream had got when it was closed
        with scratch_file() as draft:
            with draft.open("wb") as file:
                yield file
            with _writing(target):
                local = pafs.LocalFileSystem()
                pafs.copy_files(str(draft), target.path, local, target.fs)
        return
    path = target.resolved()
    temporary = f"{os.path.dirname(path)}/{temporary_name(uuid.uuid4().hex)}"
    try:
        with _writing(target), open(temporary, "wb") as file:
            with suppress(FileNotFoundError):
                shutil.copymode(path, temporary)
            yield file
            file.flush()
            os.fsync(file.fileno())
            os.replace(temporary, path)
    finally:
        with suppress(OSError):
            os.unlink(temporary)


@contextmanager
def _writing(target: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"cannot write {target}: {error.strerror or first_line(error)}") from None
