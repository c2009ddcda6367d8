"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TextIO, TypeVar

from prefixscore._errors import UsageError, first_line
from prefixscore._inputs.formats.shard import BATCH_ROWS
from prefixscore._inputs.locations import Location, parse_location

_UNDECODED = re.compile("[\ud800-\udfff]")
_Item = TypeVar("_Item")


def open_text(location: Location, encoding: str) -> TextIO:
    """Line ends are left as they are. A byte that does not decode spoils only its own row."""
    stream = io.BufferedReader(location.fs.open_input_stream(location.path), 1 << 20)
    errors = "surrogatepass" if encoding.startswith("utf-16") else "surrogateescape"
    return io.TextIOWrapper(stream, encoding, errors, newline="")


def detect_encoding(location: Location) -> str:
    with location.fs.open_input_stream(location.path) as stream:
        start = stream.read(4)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in start[:2]:
        return "utf-16-le" if start[0] else "utf-16-be"
    # UTF-8 with a damaged byte is still UTF-8: reading it as anything else garbles every row.
    valid = invalid = 0
    with open_text(location, "utf-8") as text:
        while chunk := text.read(1 << 20):
            if not chunk.isascii():
                undecoded = len(_UNDECODED.findall(chunk))
                invalid += undecoded
                valid += len(chunk) - len(chunk.encode("ascii", "ignore")) - undecoded
    return (
        "cp1252" if invalid > 4 * valid and not start.startswith(codecs.BOM_UTF8) else "utf-8-sig"
    )


def encoding_note(location: Location, encoding: str) -> str | None:
    return f"{location} is not UTF-8; reading it as Windows-1252." if encoding == "cp1252" else None


def is_damaged(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def batched(items: Iterable[_Item], start: int) -> Iterator[list[_Item]]:
    remaining = islice(items, start, None)
    while batch := list(islice(remaining, BATCH_ROWS)):
        yield batch


def read_text(path: str) -> str:
    """The whole of a small file that an option names."""
    location = parse_location(path)
    try:
        with open_text(location, detect_encoding(location)) as file:
            text = file.read()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {location}: {first_line(error)}") from error
    if is_damaged(text):
        raise UsageError(f"cannot read {location}: it has bytes that are not text")
    return text
