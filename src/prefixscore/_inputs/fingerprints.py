"""A digest of each input file. A large one is hashed in ranges, which many workers can share."""

import hashlib
from collections.abc import Collection
from itertools import islice

from prefixscore._inputs.locations import Location
from prefixscore._inputs.scan import Inputs
from prefixscore._inputs.spread import Spread
from prefixscore._inputs.watching import Stamp, watching

IN_RANGES = "ranges:"
"""Marks the SHA-256 of the hexadecimal SHA-256 of each range, joined."""
_RANGE_BYTES, _READ_BYTES = 256 << 20, 4 << 20

_Piece = tuple[Location, Stamp, range]


def fingerprints(inputs: Inputs, spread: Spread, *, whole: Collection[str] = ()) -> list[str]:
    """One for each file. Those whose paths are in `whole` get a plain SHA-256, however large."""
    plans = [
        [_pieces(*stamped, str(scanned.file.location) in whole) for stamped in scanned.stamps]
        for scanned in inputs.files
    ]
    pieces = [piece for plan in plans for of_file in plan for piece in of_file]
    digests = iter(spread(_digest, pieces, inputs.size))
    return ["+".join(_joined([*islice(digests, len(own))]) for own in plan) for plan in plans]


def _pieces(location: Location, stamp: Stamp, whole: bool) -> list[_Piece]:
    size = stamp[0]
    step = max(size, 1) if whole else _RANGE_BYTES
    return [(location, stamp, range(at, min(at + step, size))) for at in range(0, size or 1, step)]


def _digest(piece: _Piece) -> str:
    (location, stamp, span), digest = piece, hashlib.sha256()
    with watching([(location, stamp)]), location.fs.open_input_file(location.path) as file:
        file.seek(span.start)
        for at in span[::_READ_BYTES]:
            digest.update(file.read(min(_READ_BYTES, span.stop - at)))
    return digest.hexdigest()


def _joined(digests: list[str]) -> str:
    if len(digests) == 1:
        return digests[0]
    return IN_RANGES + hashlib.sha256("".join(digests).encode()).hexdigest()
