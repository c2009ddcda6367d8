"""CSV and TSV. Every cell is text, exactly as written."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from prefixscore._inputs.columns import match_names
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import batched, encoding_of, is_damaged, open_text
from prefixscore._inputs.locations import Location

_LINES_SEARCHED_FOR_HEADER, _LONGEST_HEADER = 30, 1 << 18
_LONGEST_CELL = 2**31 - 1


@dataclass(frozen=True, kw_only=True)
class DelimitedShard(Shard):
    delimiter: str
    header_lines: int
    spaced: bool
    """Whether a space follows each delimiter, as in `a, b`."""
    quoted: bool = True

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        for batch in batched(self.records(location), start):
            yield self.table(zip(*(self._row(*record) for record in batch), strict=True))

    def records(self, location: Location) -> Iterator[tuple[int, list[str], bool]]:
        """Each row that is not blank: its first line's number, its cells, and whether its quotes
        pair up. A row whose quotes do not is taken to be that line alone."""
        with open_text(location, self.encoding) as text:
            lines = _Rereadable(islice(text, self.header_lines, None))
            number = self.header_lines + 1
            while True:
                try:
                    for cells in self._reader(lines, quoted=self.quoted):
                        if any(cell and not cell.isspace() for cell in cells):
                            yield number, cells, True
                        number += len(lines.taken)
                        lines.taken.clear()
                    return
                except csv.Error:
                    yield number, next(self._reader([lines.back_to_second()], quoted=False)), False
                    number += 1

    def _reader(self, lines: Iterable[str], *, quoted: bool) -> Any:
        quoting = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        return _reader(
            lines,
            delimiter=self.delimiter,
            quoting=quoting,
            skipinitialspace=self.spaced,
            strict=True,
        )

    def _row(self, line: int, cells: list[str], paired: bool) -> list[str | None]:
        width, error = len(self.schema), None
        if any(cells[width:]):
            first = "header" if self.header_lines else "first row"
            error = (
                f"malformed row: line {line} has {len(cells)} cells, but the {first} has {width}"
            )
        if not paired:
            error = f"malformed row: the quotes in line {line} do not pair up"
        if any(map(is_damaged, cells)):
            error = f"malformed row: line {line} has bytes that are not text"
            cells = [cell.encode(errors="replace").decode() for cell in cells]
        return [*cells[:width], *[None] * (width - len(cells)), error]


class _Rereadable:
    """Lines, of which those that one record has `taken` can be given again."""

    def __init__(self, lines: Iterator[str]) -> None:
        self._lines, self._again = lines, deque[str]()
        self.taken: list[str] = []

    def __iter__(self) -> Iterator[str]:
        while line := self._again.popleft() if self._again else next(self._lines, ""):
            self.taken.append(line)
            yield line

    def back_to_second(self) -> str:
        """Gives the first."""
        first, *others = self.taken
        self._again.extendleft(reversed(others))
        self.taken.clear()
        return first


def scan_delimited(location: Location, wanted: Wanted) -> Shard:
    encoding, guessed = encoding_of(location, wanted.encoding)
    with open_text(location, encoding) as text:
        lines = [line[:_LONGEST_HEADER] for line in islice(text, _LINES_SEARCHED_FOR_HEADER)]
    suffix = f".{wanted.format}" if wanted.format else location.suffix
    delimiters = ",;\t|" if suffix == ".csv" else "\t,;|"
    if wanted.no_header and suffix not in (".csv", ".tsv"):
        delimiters = "\t"  # its lines may be sentences, each with a comma
    find = _without_header if wanted.no_header else _find_header
    header_lines, delimiter, names = find(lines, delimiters, wanted)
    spaced = len(names) > 1 and _is_spaced(lines[max(header_lines - 1, 0) :][:2], delimiter)
    notes = [guessed] if guessed else []
    if spaced:
        notes.append("There is a space after each delimiter in {}; dropping those.")
    if header_lines > 1:
        notes.append(f"Skipping the lines above the header, which is line {header_lines} of {{}}.")
    shard = DelimitedShard(
        rows=0,
        schema=pa.schema((name, pa.string()) for name in names),
        decoded_bytes=0,
        notes=tuple(notes),
        spaced=spaced,
        encoding=encoding,
        delimiter=delimiter,
        header_lines=header_lines,
    )
    return _measured(shard, location, wanted.limit)


def _reader(lines: Iterable[str], **dialect: Any) -> Any:
    csv.field_size_limit(_LONGEST_CELL)
    return csv.reader(lines, **dialect)


def _measured(shard: DelimitedShard, location: Location, limit: int | None) -> DelimitedShard:
    rows = size = 0
    for _, cells, paired in islice(shard.records(location), limit):
        if not paired and shard.delimiter == "\t":  # TSV is often written with no quoting at all
            note = "The quotes in {} do not follow CSV's rules; reading them as text."
            return _measured(
                replace(shard, quoted=False, notes=(*shard.notes, note)), location, limit
            )
        rows, size = rows + 1, size + sum(map(len, cells))
    return replace(shard, rows=rows, decoded_bytes=size)


def _is_spaced(lines: list[str], delimiter: str) -> bool:
    """Some writers leave the space out before a quoted cell, where it would spoil the quotes."""
    bare = [re.sub(r'"[^"]*"?', '"', line.rstrip("\r\n")) for line in lines]
    cells = [line.split(delimiter)[1:] for line in bare]
    is_spaced = all(cell[:1] in (" ", '"', "") for row in cells for cell in row)
    return is_spaced and any(cell.startswith(" ") for cell in cells[0])


def _find_header(lines: list[str], delimiters: str, wanted: Wanted) -> tuple[int, str, list[str]]:
    """The first line that names the most required columns: its number, delimiter and names."""
    best, header = (-1, 0, 0), (0, ",", list[str]())
    for delimiter in delimiters:
        rows = [next(_reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines]
        rows = [[cell.strip() for cell in cells] for cells in rows]
        widths = [max((i + 1 for i, cell in enumerate(cells) if cell), default=0) for cells in rows]
        for index, cells in enumerate(rows):
            rank = wanted.found_in(cells), -index, len(cells)
            if widths[index] and _under_titles(widths, index) and rank > best:
                best, header = rank, (index + 1, delimiter, match_names(cells, wanted.columns))
    number, delimiter, names = header
    return number, delimiter, [name or f"column_{i + 1}" for i, name in enumerate(names)]


def _under_titles(widths: list[int], index: int) -> bool:
    """Whether the lines above are titles and not a table: narrower, or set off by a blank line."""
    if not any(widths[:index]):
        return True
    set_off = not widths[index - 1] and any(widths[index + 1 : index + 2])
    heads_a_table = widths[index] == 1 or max(widths[index + 1 :], default=2) > 1
    return heads_a_table and (set_off or max(widths[:index]) < widths[index])


def _without_header(lines: list[str], delimiters: str, _: Wanted) -> tuple[int, str, list[str]]:
    """The first delimiter that gives every line the same number of cells, and more than one."""

    def widths(delimiter: str) -> list[int]:
        return [len(cells) for cells in _reader(lines, delimiter=delimiter) if any(cells)] or [0]

    if declared := re.fullmatch(r"sep=(.)[\r\n]*", "".join(lines[:1])):  # for Excel
        lines, delimiters = lines[1:], declared[1]
    even = (one for one in delimiters if min(widths(one)) == max(widths(one)) > 1)
    several = (one for one in delimiters if min(widths(one)) > 1)
    delimiter = next(chain(even, several, delimiters))
    names = [f"column_{number + 1}" for number in range(widths(delimiter)[0])]
    return int(bool(declared)), delimiter, names
