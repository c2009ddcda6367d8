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

from prefixscore._errors import UsageError, first_line
from prefixscore._inputs.formats.shard import BATCH_ROWS
from prefixscore._inputs.locations import Location, parse_location

UTF_8 = "utf-8-sig"  # which reads it with or without a byte-order mark

_log = logging.getLogger(__name__)
_UNDECODED = re.compile("[\ud800-\udfff]")
_CODE_PAGES = ["cp1252", "cp1251", "gb18030", "cp932"]  # a tie goes to the first
_LINES_SAMPLED, _LONGEST_SAMPLE = 200, 1 << 14
_Item = TypeVar("_Item")


def open_text(location: Location, encoding: str) -> TextIO:
    """Line ends are left as they are. A byte that does not decode spoils only its own row."""
    errors = "surrogatepass" if encoding.startswith("utf-16") else "surrogateescape"
    return io.TextIOWrapper(_open_bytes(location), encoding, errors, newline="")


def guess_encoding(location: Location) -> str:
    """Unicode, unless most of the first lines that are not ASCII are not Unicode either.

    The library is asked only for a code page, as it takes some UTF-8 for Chinese or Japanese.
    """
    with _open_bytes(location) as stream:
        unicode = codec_name(json.detect_encoding(stream.read(4)))
    with open_text(location, unicode) as text:
        pieces = iter(partial(text.readline, _LONGEST_SAMPLE), "")
        lines = list(islice(filterfalse(str.isascii, pieces), _LINES_SAMPLED))
    if unicode != UTF_8 or 2 * sum(map(is_damaged, lines)) <= len(lines):
        return unicode

    from charset_normalizer import from_bytes

    matches = from_bytes("".join(lines).encode(errors="surrogateescape"), cp_isolation=_CODE_PAGES)
    fits = [(m.chaos, _CODE_PAGES.index(name)) for m in matches for name in m.could_be_from_charset]
    return _CODE_PAGES[min(fits, default=(0, 0))[1]]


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
    """The encoding to read with, and a note if that is a guess other than UTF-8."""
    encoding = codec_name(given) if given else guess_encoding(location)
    note = f"Reading {{}} as {encoding}. If that is wrong, name the right one with --encoding."
    return encoding, None if given or encoding == UTF_8 else note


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
    try:
        encoding, note = encoding_of(location, encoding)
        with open_text(location, encoding) as file:
            text = file.read()
    except (OSError, UnicodeError) as error:
        raise UsageError(f"cannot read {location}: {first_line(error)}") from error
    if is_damaged(text):
        name = encoding.removesuffix("-sig")
        raise UsageError(f"cannot read {location}: it has bytes that are not {name} text")
    if note:
        _log.warning("%s", note.format(location))
    return text
