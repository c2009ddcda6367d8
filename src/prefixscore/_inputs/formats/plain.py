"""Plain text, as one column: a row for the whole file, or one for each line."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.delimited import DelimitedShard, scan_delimited
from prefixscore._inputs.formats.json_rows import MAX_DOCUMENT_CHARACTERS
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import batched, encoding_of, is_damaged, open_text
from prefixscore._inputs.locations import Location

TEXT = "text"
_UNSEEN = re.compile(r"[ \t]\n")
_UNSEEN_NOTE = "Some lines of {} end in white space, which is scored; --format lines drops it."


@dataclass(frozen=True, kw_only=True)
class PlainShard(Shard):
    by_line: bool

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        for batch in batched(self.texts(location), start):
            yield self.table(zip(*(_row(*numbered) for numbered in batch), strict=True))

    def texts(self, location: Location) -> Iterator[tuple[int, str]]:
        r"""Each row's first line's number, and its text. Every line end is read as `\n`."""
        with open_text(location, self.encoding, newline=None) as file:
            if self.by_line:
                lines = ((n, line) for n, line in enumerate(file, 1) if not line.isspace())
                yield from ((number, line.rstrip(" \t\n")) for number, line in lines)
                return
            text = file.read(MAX_DOCUMENT_CHARACTERS + 1)
        if len(text) > MAX_DOCUMENT_CHARACTERS:
            raise ValueError("one document may hold 256 MiB at most; try --format lines")
        yield 1, text.rstrip(" \t\n")  # whether an editor adds a last newline must not move a score


def scan_plain(location: Location, wanted: Wanted) -> Shard:
    encoding, guessed = encoding_of(location, wanted.encoding)
    shard = PlainShard(
        rows=0,
        schema=pa.schema({TEXT: pa.string()}),
        decoded_bytes=0,
        encoding=encoding,
        notes=tuple(filter(None, [guessed])),
        by_line=wanted.format == "lines",
    )
    rows, size, notes = 0, 0, shard.notes
    for _, text in islice(shard.texts(location), wanted.limit):
        if not rows and "\0" in text:
            raise ValueError("it is not plain text, since it has NUL bytes")
        if not shard.by_line and _UNSEEN.search(text):
            notes += (_UNSEEN_NOTE,)
        rows, size = rows + 1, size + len(text)
    return replace(shard, rows=rows, decoded_bytes=size, notes=notes)


def scan_table_or_document(location: Location, wanted: Wanted) -> Shard:
    """For a task that takes whole files. Only a header that names its column makes a table."""
    start = scan_delimited(location, replace(wanted, limit=1))
    assert isinstance(start, DelimitedShard)
    if not wanted.found_in(start.schema.names):
        return scan_plain(location, wanted)
    if start.delimiter == "\t" and len(start.schema) > 1:
        return scan_delimited(location, wanted)
    if start.header_lines > 1 or start.spaced:  # a sentence may have the word between commas
        raise UsageError(
            f"line {start.header_lines} of {location} may be a table's header, or part of a "
            "document; choose with --format csv, text or lines"
        )
    table = scan_delimited(location, wanted)
    note = "Reading {} as a table with a header. --format text reads it as one document."
    return replace(table, notes=(*table.notes, note))


def check_not_mixed(files: Iterable[tuple[Location, Shard]]) -> None:
    by_kind = {isinstance(shard, PlainShard): location for location, shard in files}
    if len(by_kind) > 1:
        raise UsageError(
            f"{by_kind[False]} looks like a table, and {by_kind[True]} like a document; pass "
            "--format text if they all are documents, or name the tables with a glob"
        )


def _row(first_line: int, text: str) -> tuple[str, str | None]:
    if not is_damaged(text):
        return text, None
    line = next(n for n, own in enumerate(text.split("\n"), first_line) if is_damaged(own))
    error = f"malformed row: line {line} has bytes that are not text"
    return text.encode(errors="replace").decode(), error
