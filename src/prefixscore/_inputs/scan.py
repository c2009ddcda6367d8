"""All of an INPUT, checked before any work starts, as one run of rows cut into parts."""

import csv
import logging
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._errors import UsageError, first_line
from prefixscore._inputs.columns import conform, unify
from prefixscore._inputs.formats import FORMATS, scanner_for
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.locations import SHARE_ADVICE, InputFile, Location, find_files
from prefixscore._table.rows import READ_ERROR
from prefixscore._table.schema import check_columns, check_unused, input_columns
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScannedFile:
    file: InputFile
    shard: Shard
    digest: str

    @property
    def schema(self) -> pa.Schema:
        from_path = [key for key in self.file.partitions if key not in self.shard.schema.names]
        return pa.schema([*self.shard.schema, *((key, pa.string()) for key in from_path)])


@dataclass(frozen=True)
class Inputs:
    files: list[ScannedFile]
    schema: pa.Schema
    """The files' columns, then the source file and row, then `READ_ERROR`."""

    @cached_property
    def starts(self) -> list[int]:
        """Each file's first row in the run of all rows, and last the total."""
        return list(accumulate((scanned.shard.rows for scanned in self.files), initial=0))

    @property
    def rows(self) -> int:
        return self.starts[-1]

    def locate(self, row: int) -> tuple[int, int]:
        """The index of the file that holds `row`, and the row's number there."""
        index = bisect_right(self.starts, row) - 1
        return index, row - self.starts[index]

    def describe(self, rows: range) -> str:
        (first, start), (last, stop) = self.locate(rows[0]), self.locate(rows[-1])
        begins, ends = self.files[first].file.location, self.files[last].file.location
        if first == last:
            return f"rows {start} to {stop} of {begins}"
        return f"row {start} of {begins} to row {stop} of {ends}"

    def stream(self, index: int, start: int = 0) -> Iterator[pa.Table]:
        """The rows of one file from `start` on, under the common schema."""
        file, shard = self.files[index].file, self.files[index].shard
        source_file, source_row = self.schema.names[-3:-1]
        with _reading(file.location):
            _check_unchanged(file)
            for table in shard.read(file.location, start):
                for name, value in {**file.partitions, source_file: str(file.location)}.items():
                    if name not in table.column_names:
                        repeated = pa.repeat(pa.scalar(value, pa.string()), len(table))
                        table = table.append_column(name, repeated)
                table = table.append_column(source_row, [np.arange(start, start + len(table))])
                start += len(table)
                yield conform(table, self.schema)


class RowReader:
    """Reads ranges of rows. It keeps its place, so rising ranges decode each file only once."""

    def __init__(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._stream: Iterator[pa.Table] = iter(())
        self._file = -1
        self._position = 0
        self._ahead = inputs.schema.empty_table()

    def read(self, rows: range) -> pa.Table:
        pieces, row = [], rows.start
        while row < rows.stop:
            self._advance_to(row)
            pieces.append(self._ahead.slice(row - self._position, rows.stop - row))
            row += len(pieces[-1])
        return pa.concat_tables(pieces).combine_chunks()

    def _advance_to(self, row: int) -> None:
        """Make `_ahead`, which begins at `_position`, hold `row`."""
        index, start = self._inputs.locate(row)
        far = row - self._position > max(start // 2, 1 << 16)  # seeking costs less than decoding
        if index != self._file or row < self._position or far:
            self._stream, self._file = self._inputs.stream(index, start), index
            self._position, self._ahead = row, self._ahead.slice(0, 0)
        while row >= self._position + len(self._ahead):
            self._position += len(self._ahead)
            self._ahead = next(self._stream)


def scan_inputs(
    source: Location,
    task: Task[Any],
    output: Location | None = None,
    *,
    encoding: str | None = None,
) -> Inputs:
    """Find and check every file. `output` is left out if it lies inside `source`."""
    wanted = Wanted(input_columns(task), task.required_columns(), encoding)
    added = pa.schema({"source_file": pa.string(), "source_row": pa.int64()})
    added = pa.schema(field.with_name(task.column_prefix + field.name) for field in added)
    with _reading(source):
        found = find_files(source, output)
    with ThreadPoolExecutor(8) as pool:
        scans = list(pool.map(lambda file: _scan(file, wanted), found))

    files = [scanned for scanned in scans if scanned]
    if not files:
        raise UsageError(f"the input {source} has no file named as {FORMATS}")
    others = [file.location for file, scanned in zip(found, scans, strict=True) if not scanned]
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        _log.warning("Skipping %s%s: not %s.", others[0], more, FORMATS)
    for note in [note for scanned in files for note in scanned.shard.notes][:5]:
        _log.warning("%s", note)

    files = [scanned for scanned in files if scanned.shard.rows]
    if not files:
        raise UsageError(f"the input {source} has no rows")
    for scanned in files:
        names, where = scanned.schema.names, str(scanned.file.location)
        name, count = Counter(names or [""]).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{where} has {count} columns named {name!r}")
        check_columns(task, names, where)
        check_unused(added.names, names, where)
    schema = unify((scanned.schema for scanned in files), exact=wanted.columns)
    return Inputs(files, pa.schema([*schema, *added, (READ_ERROR, pa.string())]))


def _scan(file: InputFile, wanted: Wanted) -> ScannedFile | None:
    with _reading(file.location):
        scan = scanner_for(file.location)
        return scan and ScannedFile(file, scan(file.location, wanted), file.location.digest())


def _check_unchanged(file: InputFile) -> None:
    info = file.location.info()
    if not info.is_file:
        raise UsageError(f"{file.location} is gone, or a worker cannot see it; {SHARE_ADVICE}")
    # An object store may report one time with different precision in a listing and a look-up.
    if info.size != file.size or (file.location.is_local and info.mtime_ns != file.modified):
        raise UsageError(f"{file.location} changed while the job was running")


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except (OSError, ValueError, RecursionError, csv.Error, pa.ArrowException) as error:
        raise UsageError(f"cannot read {location}: {first_line(error)}") from error
