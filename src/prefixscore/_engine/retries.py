"""What to try with the rows whose results are not finite.

A NaN passes through attention masks to its neighbours, so most such rows are sound by themselves.
In float16 the first of them has usually overflowed, and is sound in float32.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from prefixscore._engine.choose.ladder import Rung
from prefixscore._engine.run import Sharing
from prefixscore._engine.unpacked.plain import OneByOne
from prefixscore._errors import first_line

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Way:
    shared: Sharing | None
    plain: OneByOne
    wide: bool = False
    """Whether it computes in float32, whatever the weights are in."""
    searches: bool = False
    """Whether it may leave the losers of a contest unfinished."""

    @contextmanager
    def attempt(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # no room for one layer in float32, or code that needs its dtype
            if not self.wide:
                raise
            _log.info("Rows cannot be computed again in float32: %s.", first_line(error))


def retries(rung: Rung) -> Iterator[Way]:
    alone = OneByOne(rung.plain.backbone, rung.plain.stats)
    if alone.backbone.dtype == torch.float16:
        if rung.shared:
            yield Way(rung.shared.for_float32(), alone, wide=True)
        yield Way(None, alone, wide=True)
    yield Way(None, alone)
