"""Text files, in the encodings that editors and spreadsheets save."""

import codecs
import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import TextIO, TypeVar

from prefixscore._errors import UsageError, reworded
from prefixscore._inputs.formats.shard import BATCH_ROWS
from prefixscore._inputs.locations import Location, parse_location

UTF_8 = "utf-8-sig"  # which reads it with or without a byte-order mark

_log = logging.getLogger(__name__)
_UNDECODED = re.compile("[\ud800-\udfff]")
_AS_WINDOWS_WRITES = {"shift_jis": "cp932", "big5": "cp950"}  # these add characters such as ①
_LINES_SAMPLED, _LONGEST_SAMPLE = 200, 1 << 14
_Item = TypeVar("_Item")


def open_text(location: Location, encoding: str, newline: str | None = "") -> TextIO:
    """By default, line ends are kept. A byte that does not decode spoils only its own row."""
    errors = "surrogatepass" if encoding.startswith("utf-16") else "surrogateescape"
    return io.TextIOWrapper(_open_bytes(location), encoding, errors, newline)


def codec_name(encoding: str) -> str:
    """One spelling for each encoding that a user may name."""
    try:
        "".encode(encoding)
    except LookupError:
        raise UsageError(
            f"--encoding {encoding} is not a text encoding that Python knows"
        ) from None
    name = codecs.lookup(encoding).name
    return UTF_8 if name == "utf-8" else name


def encoding_of(location: Location, given: str | None) -> tuple[str, str | None]:
    """The encoding to read with, and a note if that is a guess.

    A file that is plainly Unicode is read as such, whatever is `given`: one command may read
    a spreadsheet's CSV and an editor's UTF-8.
    """
    given = given and codec_name(given)
    with _open_bytes(location) as stream:
        start = stream.read(4)
    unicode = codec_name(json.detect_encoding(start))
    if unicode != UTF_8 or start.startswith(codecs.BOM_UTF8):
        return unicode, None
    with open_text(location, UTF_8) as text:
        pieces = iter(partial(text.readline, _LONGEST_SAMPLE), "")
        lines = list(islice(filterfalse(str.isascii, pieces), _LINES_SAMPLED))
    damaged = sum(map(is_damaged, lines))
    if 2 * damaged < len(lines):
        return UTF_8, None
    if given or 2 * damaged == len(lines):
        return given or UTF_8, None
    guess = _code_page("".join(lines).encode(errors="surrogateescape"), location)
    return guess, f"Reading {{}} as {guess}. If that is wrong, name the right one with --encoding."


def _code_page(sample: bytes, location: Location) -> str:
    import chardet

    if not (guess := chardet.detect(sample)["encoding"]):
        raise UsageError(f"cannot tell the encoding of {location}; name it with --encoding")
    return _AS_WINDOWS_WRITES.get(codec_name(guess), codec_name(guess))


def _open_bytes(location: Location) -> io.BufferedReader:
    return io.BufferedReader(location.open(), 1 << 20)


def is_damaged(text: str) -> bool:
    return not text.isascii() and _UNDECODED.search(text) is not None


def batched(items: Iterable[_Item], start: int) -> Iterator[list[_Item]]:
    remaining = islice(items, start, None)
    while batch := list(islice(remaining, BATCH_ROWS)):
        yield batch


def read_text(path: str, encoding: str | None) -> str:
    """The whole of a small file that an option names."""
    location = parse_location(path)
    with reworded(f"cannot read {location}: ", OSError, UnicodeError):
        encoding, note = encoding_of(location, encoding)
        with open_text(location, encoding) as file:
            text = file.read()
    if is_damaged(text):
        name = encoding.removesuffix("-sig")
        raise UsageError(f"cannot read {location}: it has bytes that are not {name} text")
    if note:
        _log.warning("%s", note.format(location))
    return text
