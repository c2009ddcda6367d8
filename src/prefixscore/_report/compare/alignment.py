"""Two jobs' rows side by side, whatever order their parts hold them in."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import Observation, makes_picks, observe_by_row
from prefixscore._report.scratch import Shelf
from prefixscore._table.cells import is_absent
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns

RowPair = tuple[list[Observation], list[Observation]]


class _Compared(NamedTuple):
    """The input columns that show two jobs to be over the same rows."""

    fixed: list[str]
    answers: list[str]
    """Those of the candidates and the gold, which may hold the same candidates in another order."""


@dataclass(frozen=True)
class Aligned:
    """One job's batches, with what another job made of the same rows."""

    _job: FinishedJob
    _other: FinishedJob
    _compared: _Compared
    _shelf: Shelf

    @staticmethod
    @contextmanager
    def of(job: FinishedJob, other: FinishedJob) -> Iterator["Aligned"]:
        """Both jobs' gold formats are settled."""
        compared = _columns_to_compare(job, other)
        with Shelf.temporary() as shelf:
            for table in other.batches():
                shelf.put(
                    (number, (sums, [_packed(shelf, seen) for seen in found]))
                    for number, sums, found in _rows(other, table, compared)
                )
            yield Aligned(job, other, compared, shelf)

    def pairs(self, table: pa.Table) -> Iterator[RowPair]:
        for number, sums, ours in _rows(self._job, table, self._compared):
            other_sums, shelved = self._shelf.get(number)
            theirs = [Observation._make((*own, self._shelf.shared(key))) for key, own in shelved]
            if sums[0] != other_sums[0] or (sums != other_sums and _offers_differ(ours, theirs)):
                jobs = f"{self._job.name} and {self._other.name}"
                raise UsageError(f"{jobs} are over different rows: row {number} is not the same")
            yield ours, theirs


def read_the_same_files(first: FinishedJob, second: FinishedJob) -> bool:
    files = [[(f["sha256"], f["rows"]) for f in job.manifest.inputs] for job in (first, second)]
    return files[0] == files[1] and have_the_same(first, second, "split", "no_header")


def have_the_same(first: FinishedJob, second: FinishedJob, *settings: str) -> bool:
    """An option that is newer than a manifest is absent there, which means off."""
    ours, theirs = first.settings, second.settings
    return all((ours.get(name) or None) == (theirs.get(name) or None) for name in settings)


def _packed(shelf: Shelf, seen: Observation) -> tuple[bytes, tuple[Any, ...]]:
    """Its offer, which many rows may share, is kept apart from its other fields."""
    return shelf.share(seen.offer), seen[:-1]


def _columns_to_compare(*jobs: FinishedJob) -> _Compared:
    """None are needed for the same files. Otherwise the rows may have been saved another way."""
    if read_the_same_files(*jobs):
        return _Compared([], [])
    ours, theirs = (list(job.manifest.columns)[:-2] for job in jobs)
    common = [name for name in ours if name in theirs]
    prompts = [_stored_names(job, job.task.prompt_columns()) for job in jobs]
    if not any(prompt <= set(common) for prompt in prompts):
        raise UsageError(
            f"{jobs[0].name} and {jobs[1].name} may be over different rows: their input files "
            "differ, and neither has the columns of the other's prompt"
        )
    read = (_stored_names(job, input_columns(job.task)) for job in jobs if makes_picks(job))
    answers = set[str]().union(*read).difference(*prompts)
    return _Compared([n for n in common if n not in answers], [n for n in common if n in answers])


def _stored_names(job: FinishedJob, names: list[str]) -> set[str]:
    return {found[0] for name in names if (found := find_column(name, job.manifest.columns))}


def _rows(
    job: FinishedJob, table: pa.Table, compared: _Compared
) -> Iterator[tuple[int, tuple[int, ...], list[Observation]]]:
    """For each row: its number in the input, its two checksums and its observations."""
    sums = zip(*(map(_checksum, read_rows(table, names)) for names in compared), strict=True)
    return zip(job.row_numbers(table), sums, observe_by_row(job, table), strict=True)


def _checksum(cells: dict[str, Any]) -> int:
    """CSV holds every cell as text, and a list as JSON or as Python prints it."""
    text = "\0".join("" if is_absent(cells[n]) else str(cells[n]) for n in sorted(cells))
    return zlib.crc32(text.replace("'", '"').encode(errors="replace"))


def _offers_differ(*found: list[Observation]) -> bool:
    ours, theirs = (
        sorted((seen.offer.question_text, sorted(seen.offer.labels)) for seen in own)
        for own in found
    )
    return bool(ours and theirs) and ours != theirs
