"""Two jobs' rows side by side, whatever order their parts hold them in."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._labels.observation import Observation
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import makes_picks, observe_by_row
from prefixscore._report.scratch import Shelf
from prefixscore._table.cells import is_absent
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns

RowPair = tuple[list[Observation], list[Observation]]
_Pairing = Callable[[pa.Table], Iterator[RowPair]]


class _Compared(NamedTuple):
    """The input columns that show two jobs to be over the same rows."""

    fixed: list[str]
    answers: list[str]
    """Those of the candidates and the gold, which may hold the same candidates in another order."""


@contextmanager
def aligned(job: FinishedJob, other: FinishedJob) -> Iterator[_Pairing]:
    """Gives a function that pairs a batch of `job` with what `other` made of the same rows.

    Both jobs' gold formats are settled.
    """
    compared = _columns_to_compare(job, other)

    def pairs(table: pa.Table) -> Iterator[RowPair]:
        for number, sums, ours in _rows(job, table, compared):
            other_sums, shelved = shelf.get(number) or ((None,), [])  # another --sample lacks it
            theirs = [Observation._make((*own, shelf.shared(key))) for key, own in shelved]
            if sums[0] != other_sums[0] or (sums != other_sums and _offers_differ(ours, theirs)):
                jobs = f"{job.name} and {other.name}"
                raise UsageError(f"{jobs} are over different rows: row {number} is not the same")
            yield ours, theirs

    with Shelf.temporary() as shelf:
        for table in other.batches():
            # An offer, which many rows may share, is kept apart from the other fields.
            shelf.put(
                (number, (sums, [(shelf.share(seen.offer), seen[:-1]) for seen in found]))
                for number, sums, found in _rows(other, table, compared)
            )
        yield pairs


def _columns_to_compare(*jobs: FinishedJob) -> _Compared:
    """None are needed for the same files. Otherwise the rows may have been saved another way."""
    if jobs[0].read_the_files_of(jobs[1]):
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
