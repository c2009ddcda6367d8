"""All of an INPUT, checked before any work starts, as one run of rows cut into parts."""

import logging
import random
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from itertools import accumulate, islice
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._inputs.columns import conform, unify
from prefixscore._inputs.formats import ANY_TEXT, FORMATS, Scan, scanner_for
from prefixscore._inputs.formats.delimited import DelimitedShard
from prefixscore._inputs.formats.parquet import scan_parquet
from prefixscore._inputs.formats.plain import check_not_mixed
from prefixscore._inputs.formats.shard import BATCH_ROWS, Shard, Wanted
from prefixscore._inputs.formats.webdataset import scan_tar
from prefixscore._inputs.layouts import Layout, find_layout
from prefixscore._inputs.locations import InputFile, Location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.retrieval.beir import benchmark_layout
from prefixscore._inputs.sampling import SampledShard
from prefixscore._inputs.splits import chosen_splits
from prefixscore._inputs.spread import Spread, in_threads
from prefixscore._inputs.watching import Stamp, reading, watching
from prefixscore._table.column_names import loose, splits_of
from prefixscore._table.rows import READ_ERROR
from prefixscore._table.schema import check_columns, check_unused, input_columns
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)
_MOST_NOTES = 8


@dataclass(frozen=True)
class ScannedFile:
    file: InputFile
    shard: Shard
    stamps: list[tuple[Location, Stamp]]
    """Of the file and any that goes with it, from before the scan."""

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

    @property
    def size(self) -> int:
        """In bytes, as the files are stored."""
        return sum(stamp[0] for scanned in self.files for _, stamp in scanned.stamps)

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

    def sampled(self, count: int, seed: object) -> "Inputs":
        """That many of its rows at most, in their order. A file that has none is left out."""
        if count >= self.rows:
            return self
        drawn = np.sort(random.Random(f"rows {seed}").sample(range(self.rows), count))
        by_file, files = np.split(drawn, np.searchsorted(drawn, self.starts[1:-1])), []
        for scanned, start, picks in zip(self.files, self.starts, by_file, strict=False):
            if len(picks):
                shard = SampledShard.of(scanned.shard, picks - start, start, self.schema.names[-2])
                files.append(replace(scanned, shard=shard))
        return Inputs(files, self.schema)

    def tables(self) -> Iterator[pa.Table]:
        """All the rows, some at a time."""
        reader = RowReader(self)
        for start in range(0, self.rows, BATCH_ROWS):
            yield reader.read(range(start, min(start + BATCH_ROWS, self.rows)))

    def stream(self, index: int, start: int) -> Iterator[pa.Table]:
        """The rows of one file from `start` on, under the common schema."""
        file, shard = self.files[index].file, self.files[index].shard
        source_file, source_row = self.schema.names[-3:-1]
        for table in shard.read(file.location, start):
            table = table.slice(0, shard.rows - start)
            for name, value in {**file.partitions, source_file: str(file.location)}.items():
                if name not in table.column_names:
                    repeated = pa.repeat(pa.scalar(value, pa.string()), len(table))
                    table = table.append_column(name, repeated)
            if source_row not in table.column_names:  # sorted and sampled rows have theirs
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
            index, _ = self._inputs.locate(row)
            with watching(self._inputs.files[index].stamps):
                while row < (stop := min(rows.stop, self._inputs.starts[index + 1])):
                    self._advance_to(row)
                    pieces.append(self._ahead.slice(row - self._position, stop - row))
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
    options: InputOptions | None = None,
    spelt: Collection[str] = (),
    spread: Spread = in_threads,
) -> Inputs:
    """Find and check every file. `output` is left out if it lies inside `source`.

    A column that differs only in case or spacing from one of `spelt` gets that name.
    """
    wanted = _wanted(task, options or InputOptions(), spelt)
    added = pa.schema({"source_file": pa.string(), "source_row": pa.int64()})
    added = pa.schema(field.with_name(task.column_prefix + field.name) for field in added)
    with reading(source):
        layout = benchmark_layout(source, options)
        layout = layout or find_layout(source, output, wanted.split, wanted.format)
    if getattr(task, "reads_whole_files", False) and not wanted.no_header:
        wanted = replace(wanted, whole_files=layout.may_be_documents)
    scans = _scan_all(layout, wanted, spread)

    files = [scanned for scanned in scans if scanned]
    if not files:
        raise UsageError(f"the input {source} has no file of {FORMATS}")
    check_not_mixed((scanned.file.location, scanned.shard) for scanned in files)
    if wanted.split and not (layout.is_split or all(f.shard.is_split for f in files)):
        chosen_splits(wanted.split, [], source)
    notes = defaultdict(list)
    for file, scanned in zip(layout.files, scans, strict=False):
        for note in scanned.shard.notes if scanned else ["Skipping {}, which is not a table."]:
            notes[note].append(file.location)
    for note, (first, *others) in islice(notes.items(), _MOST_NOTES):
        _log.warning("%s", note.format(f"{first} and {len(others)} more" if others else first))

    files = [scanned for scanned in files if scanned.shard.rows]
    if not files:
        raise UsageError(f"the input {source} has no rows")
    for scanned in files:
        names, where = scanned.schema.names, str(scanned.file.location)
        name, count = Counter(names or [""]).most_common(1)[0]
        if count > 1:
            raise UsageError(f"{where} has {count} columns named {name!r}")
        check_columns(task.for_columns(names), scanned.schema, where)
        check_unused(added.names, names, where)
    schema = unify((scanned.schema for scanned in files), exact=wanted.exact)
    inputs = Inputs(files, pa.schema([*schema, *added, (READ_ERROR, pa.string())]))
    return inputs.sampled(wanted.sample, task.seed) if wanted.sample else inputs


def _wanted(task: Task[Any], options: InputOptions, spelt: Collection[str]) -> Wanted:
    def columns(names: Iterable[str]) -> list[str]:
        return [column for name in names for column, _ in splits_of(name)]

    # Gold may be named on a finished job, so it has no say in a column's type or stored name.
    read, gold = input_columns(task), getattr(task, "gold_column", None)
    stored = {loose(name): name for name in spelt}
    return Wanted(
        **{field.name: getattr(options, field.name) for field in fields(InputOptions)},
        columns=[*spelt, *(name for name in columns(read) if loose(name) not in stored)],
        exact=[stored.get(loose(name), name) for name in columns(set(read) - {gold})],
        required=task.required_columns(),
    )


@dataclass(frozen=True)
class _Unscanned:
    file: InputFile
    scan: Scan
    stamps: list[tuple[Location, Stamp]]

    def scanned(self, wanted: Wanted) -> ScannedFile:
        with watching(self.stamps):
            return ScannedFile(self.file, self.scan(self.file.location, wanted), self.stamps)


def _scan_all(layout: Layout, wanted: Wanted, spread: Spread) -> list[ScannedFile | None]:
    """None for a text file that is not a table. It stops at the file that reaches a limit."""
    if wanted.limit is None:
        return _scan(layout.files, layout, wanted, spread)
    scans, left = [], wanted.limit
    for file in layout.files:
        [scanned] = _scan([file], layout, replace(wanted, limit=left), spread)
        if scanned:
            whole, rows = scanned.shard, min(scanned.shard.rows, left)
            size = whole.decoded_bytes * rows // max(whole.rows, 1)
            scanned = replace(scanned, shard=replace(whole, rows=rows, decoded_bytes=size))
            left -= rows
        scans.append(scanned)
        if not left:
            break
    return scans


def _scan(
    files: list[InputFile], layout: Layout, wanted: Wanted, spread: Spread
) -> list[ScannedFile | None]:
    """Parquet's footers are read here. The other formats must be read through."""
    found = in_threads(partial(_identify, layout, wanted), files)
    footed = [one for one in found if one.scan is scan_parquet]
    others = [one for one in found if one.scan is not scan_parquet]
    scan = partial(_Unscanned.scanned, wanted=wanted)
    size = sum(stamp[0] for one in others for _, stamp in one.stamps)
    scanned = [*in_threads(scan, footed), *spread(scan, others, size)]
    by_path = {one.file.location.path: one for one in scanned if _is_table(one, layout, wanted)}
    return [by_path.get(file.location.path) for file in files]


def _is_table(scanned: ScannedFile, layout: Layout, wanted: Wanted) -> bool:
    """Among other files, one such as `labels.txt` is one only if it has a table's header."""
    location, shard = scanned.file.location, scanned.shard
    if wanted.format or location.suffix not in ANY_TEXT or not isinstance(shard, DelimitedShard):
        return True
    if len(layout.files) == 1 or (shard.delimiter == "\t" and len(shard.schema) > 1):
        return True
    if wanted.no_header and len(layout.suffixes) > 1:
        raise UsageError(
            f"with --no-header, nothing tells whether {location} holds rows; name the files to "
            "read with a glob such as 'FOLDER/*.csv'"
        )
    return wanted.found_in(scanned.schema.names) > 0


def _identify(layout: Layout, wanted: Wanted, file: InputFile) -> _Unscanned:
    locations, stamps = [file.location], []
    with reading(file.location):
        scan: Scan
        if layout.joined:
            scan, locations = layout.joined
        elif listed := layout.labels.get(file.location.path):
            scan = partial(scan_tar, labels=listed[0], listed=listed[1])
            locations.append(listed[0])
        else:
            scan = scanner_for(file.location, wanted)
        for location in locations:
            if not (stamp := location.stamp()):
                raise UsageError(f"cannot read {location}: there is no such file")
            stamps.append((location, stamp))
    return _Unscanned(file, scan, stamps)
