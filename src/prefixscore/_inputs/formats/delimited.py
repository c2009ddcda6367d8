"""CSV and TSV. Every cell is text, exactly as written."""

import csv
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import pyarrow as pa

from prefixscore._inputs.columns import match_names
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import (
    batched,
    encoding_of,
    is_damaged,
    open_text,
)
from prefixscore._inputs.locations import Location
from prefixscore._table.rows import READ_ERROR

_LINES_SEARCHED_FOR_HEADER = 30
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class DelimitedShard(Shard):
    delimiter: str
    header_lines: int
    spaced: bool
    """Whether a space follows each delimiter, as in `a, b`."""
    quoted: bool = True

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        schema = self.schema.append(pa.field(READ_ERROR, pa.string()))
        for batch in batched(self.records(location), start):
            rows = [self._row(line, cells) for line, cells in batch]
            yield pa.table([list(column) for column in zip(*rows, strict=True)], schema=schema)

    def records(self, location: Location) -> Iterator[tuple[int, list[str]]]:
        """Each row that is not blank, with the number of its first line."""
        with open_text(location, self.encoding) as text:
            reader = _reader(
                islice(text, self.header_lines, None),
                delimiter=self.delimiter,
                quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
                skipinitialspace=self.spaced,
                strict=True,
            )
            line = self.header_lines + 1
            try:
                for cells in reader:
                    if any(cell.strip() for cell in cells):
                        yield line, cells
                    line = self.header_lines + reader.line_num + 1
            except csv.Error as error:
                raise csv.Error(f"the quotes in the row at line {line} do not pair up") from error

    def _row(self, line: int, cells: list[str]) -> list[str | None]:
        width, error = len(self.schema), None
        if any(cells[width:]):
            error = f"malformed row: line {line} has {len(cells)} cells, but the header has {width}"
        if any(map(is_damaged, cells)):
            error = f"malformed row: line {line} has bytes that are not text"
            cells = [cell.encode(errors="replace").decode() for cell in cells]
        return [*cells[:width], *[None] * (width - len(cells)), error]


def scan_delimited(location: Location, wanted: Wanted) -> Shard:
    encoding, guessed = encoding_of(location, wanted.encoding)
    with open_text(location, encoding) as text:
        lines = list(islice(text, _LINES_SEARCHED_FOR_HEADER))
    header_lines, delimiter, names = _find_header(location, lines, wanted)
    spaced = len(names) > 1 and _is_spaced(lines[header_lines - 1 :][:2], delimiter)
    note = f"{location} has a space after each delimiter; dropping those." if spaced else None
    shard = DelimitedShard(
        rows=0,
        schema=pa.schema((name, pa.string()) for name in names),
        decoded_bytes=0,
        notes=tuple(filter(None, [guessed, note])),
        spaced=spaced,
        encoding=encoding,
        delimiter=delimiter,
        header_lines=header_lines,
    )
    try:
        return _measured(shard, location)
    except csv.Error:
        if delimiter != "\t":
            raise
        note = f"{location} does not follow CSV's quoting rules; reading its quotes as text."
        return _measured(replace(shard, quoted=False, notes=(*shard.notes, note)), location)


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, **dialect)


def _measured(shard: DelimitedShard, location: Location) -> DelimitedShard:
    rows = size = 0
    for _, cells in shard.records(location):
        rows, size = rows + 1, size + sum(map(len, cells))
    return replace(shard, rows=rows, decoded_bytes=size)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    rows = _reader(lines, delimiter=delimiter)
    return all(cell.startswith(" ") for cells in rows for cell in cells[1:])


def _find_header(
    location: Location, lines: list[str], wanted: Wanted
) -> tuple[int, str, list[str]]:
    """The first line that names the most required columns: its number, delimiter and names."""
    best, header = (-1, 0, 0), (0, ",", list[str]())
    for number, line in enumerate(lines, start=1):
        for delimiter in "\t,;|" if ".tsv" in location.path.lower() else ",;\t|":
            cells = next(_reader([line], delimiter=delimiter, skipinitialspace=True))
            names = match_names([cell.strip() for cell in cells], wanted.columns)
            found = sum(any(name in names for name in choices) for choices in wanted.required)
            if any(names) and (rank := (found, -number, len(names))) > best:
                best, header = rank, (number, delimiter, names)
    number, delimiter, names = header
    return number, delimiter, [name or f"column_{i + 1}" for i, name in enumerate(names)]
