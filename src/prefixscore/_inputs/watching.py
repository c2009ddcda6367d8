"""Reading a file with care: a failure names it, and a change since it was found is noticed."""

import csv
from collections.abc import Iterator
from contextlib import contextmanager
from lzma import LZMAError
from tarfile import TarError

import pyarrow as pa

from prefixscore._errors import UsageError, reworded
from prefixscore._inputs.locations import SHARE_ADVICE, Location

_UNREADABLE = OSError, EOFError, ValueError, RecursionError, csv.Error, LZMAError, TarError

Stamp = tuple[int, ...]


@contextmanager
def reading(location: Location) -> Iterator[None]:
    failure = f"cannot read {location}: "
    with reworded(failure, *_UNREADABLE, pa.ArrowException), location.accessed("read"):
        yield


@contextmanager
def watching(stamps: list[tuple[Location, Stamp]]) -> Iterator[None]:
    """`reading` the first of these files. It also raises if any no longer has its stamp."""
    try:
        with reading(stamps[0][0]):
            yield
    finally:
        for location, then in stamps:
            _check_unchanged(location, then)


def _check_unchanged(location: Location, then: Stamp) -> None:
    with reading(location):
        now = location.stamp()
    if now is None:
        raise UsageError(f"{location} is gone, or a worker cannot see it; {SHARE_ADVICE}")
    if now != then:
        raise UsageError(
            f"{location} changed while the job was running. Nothing from the new version was "
            "stored: restore the file to resume, or pass --overwrite to start afresh"
        )
