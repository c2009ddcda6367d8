"""Two jobs over the same rows, matched row by row, whatever order their parts hold them in."""

import heapq
import tempfile
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefixscore._errors import UsageError
from prefixscore._report.figures import Figures, group_names
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import Label, Observation, described, observe, value_name
from prefixscore._report.paired import Paired
from prefixscore._table.cells import is_absent
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import read_rows

# `total` is the sum of a row's `count` values.
_CHECKSUMS = "cells", "offered", "texts", "positions"
_ROW = np.dtype(
    [("place", "i8"), ("total", "f8"), ("count", "i4"), *((name, "u4") for name in _CHECKSUMS)]
)


def check_comparable(first: FinishedJob, second: FinishedJob) -> None:
    jobs = f"{first.name} and {second.name}"
    if first.manifest.task != second.manifest.task:
        raise UsageError(f"{jobs} are a {first.manifest.task} and a {second.manifest.task} job")
    if not value_name(first):
        raise UsageError(f"{first.manifest.task} jobs have no result that can be compared")
    if first.manifest.rows != second.manifest.rows:
        counts = f"{first.manifest.rows:,} and {second.manifest.rows:,}"
        raise UsageError(f"{jobs} are over different rows: they have {counts}")


def compare(
    first: FinishedJob, second: FinishedJob, *, judged: bool, by: str | None, shown: int
) -> Figures:
    """The jobs' gold formats are settled. If `judged`, accuracies are compared, else the values."""
    if first.manifest.task == "perplexity":  # a loss is per token, so it depends on the tokenizer
        first, second = (replace(job, measure="bits_per_byte") for job in (first, second))
    whole, groups, counts = Paired(), defaultdict[str, Paired](Paired), Counter[str]()
    widest: list[tuple[float, int, int]] = []
    compared = _columns_to_compare(first, second)
    with tempfile.TemporaryFile() as file:
        others = np.memmap(file, _ROW, shape=second.manifest.rows)
        for _, numbers, rows in _rows(second, compared, judged):
            others[numbers] = rows
        for table, numbers, ours in _rows(first, compared, judged):
            theirs = others[numbers]
            if len(unlike := np.flatnonzero(ours["cells"] != theirs["cells"])):
                jobs, row = f"{first.name} and {second.name}", numbers[unlike[0]]
                raise UsageError(f"{jobs} are over different rows: row {row} is not the same")
            both = (ours["count"] == theirs["count"]) & (ours["count"] > 0)
            columns = np.stack([ours["total"], theirs["total"], ours["count"]])
            whole.add(*columns[:, both])
            names = np.array(group_names(table, by) if by else [], object)
            for name in set(names):
                groups[name].add(*columns[:, both & (names == name)])

            gaps = (theirs["total"] - ours["total"]) * both
            differ = _picks_differ(ours, theirs)
            if value_name(first) != "confidence":
                differ = gaps != 0
            elif not judged:
                gaps = differ
            counts.update(disagreements=int(differ.sum()))
            if judged:
                counts.update(
                    only_first_right=int((gaps < 0).sum()), only_second_right=int((gaps > 0).sum())
                )
            found = zip(
                -np.abs(gaps[differ] * 1.0),
                ours["place"][differ],
                theirs["place"][differ],
                strict=True,
            )
            widest = heapq.nsmallest(shown, [*widest, *found])

    figures: Figures = {
        "measure": "accuracy" if judged else value_name(first),
        **whole.figures(),
        **counts,
    }
    figures["examples"] = [_disagreement(first, second, *places) for _, *places in widest]
    if by:
        figures |= {"by": by, "groups": {name: groups[name].figures() for name in sorted(groups)}}
    return figures


def _columns_to_compare(first: FinishedJob, second: FinishedJob) -> list[str]:
    """None are needed for the same files. Otherwise the rows may have been saved another way."""
    files = [[(f["sha256"], f["rows"]) for f in job.manifest.inputs] for job in (first, second)]
    same_reading = all(
        (first.manifest.settings.get(name) or None) == (second.manifest.settings.get(name) or None)
        for name in ("split", "no_header")
    )
    if files[0] == files[1] and same_reading:
        return []
    ours, theirs = (list(job.manifest.columns)[:-2] for job in (first, second))
    common = [name for name in ours if name in theirs]
    if not any(_prompt_is_within(job, common) for job in (first, second)):
        raise UsageError(
            f"{first.name} and {second.name} may be over different rows: their input files differ, "
            "and neither has the columns of the other's prompt"
        )
    return common


def _prompt_is_within(job: FinishedJob, columns: list[str]) -> bool:
    own = [name for name in job.task.prompt_columns() if find_column(name, job.manifest.columns)]
    return all(find_column(name, columns) for name in own)


def _picks_differ(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The same candidates may be in another order, and others may be the same ones reworded."""
    texts, positions = (ours[name] != theirs[name] for name in ("texts", "positions"))
    both_picked = (ours["texts"] > 0) & (theirs["texts"] > 0)
    return np.where(ours["offered"] == theirs["offered"], texts, positions) & both_picked


def _rows(
    job: FinishedJob, compared: list[str], judged: bool
) -> Iterator[tuple[pa.Table, np.ndarray, np.ndarray]]:
    """Each batch, its rows' numbers in the whole input, and what those rows come to."""
    paths = pa.array([file["path"] for file in job.manifest.inputs])
    starts, place = np.array([0, *accumulate(file["rows"] for file in job.manifest.inputs)]), 0
    for table in job.batches():
        files = pc.index_in(job.added(table, "source_file"), paths).to_numpy()
        rows = np.zeros(len(table), _ROW)
        rows["place"], place = np.arange(place, place + len(table)), place + len(table)
        if compared:
            rows["cells"] = [_checksum(*row.values()) for row in read_rows(table, compared)]
        good = np.flatnonzero(pc.is_null(job.added(table, "error")).to_numpy())
        total, count, picks = rows["total"], rows["count"], [rows[n] for n in _CHECKSUMS[1:]]
        for seen in observe(job, job.good_rows(table)):
            row = good[seen.row]
            if seen.picked:
                for sums, value in zip(picks, _pick(seen), strict=True):
                    sums[row] = _checksum(sums[row], value) | 1
            if not judged or seen.right is not None:
                total[row] += bool(seen.right) if judged else seen.value
                count[row] += 1
        yield table, starts[files] + job.added(table, "source_row").to_numpy(), rows


def _checksum(*cells: object) -> int:
    """CSV holds every cell as text, and a list as JSON or as Python prints it."""
    text = "\0".join("" if is_absent(cell) else str(cell) for cell in cells)
    return zlib.crc32(text.replace("'", '"').encode(errors="replace"))


def _pick(seen: Observation) -> tuple[list[str], str, int]:
    picked = seen.picked or Label("", "", 0)
    return sorted(str(text).strip() for text in seen.offered), picked.text, picked.position


def _disagreement(first: FinishedJob, second: FinishedJob, *places: int) -> Figures:
    (table, ours), (_, theirs) = map(_observed_at, (first, second), places)
    pairs = list(zip(ours, theirs, strict=False))
    picks = [(_pick(one), _pick(other)) for one, other in pairs]
    differ = [a[1] != b[1] if a[0] == b[0] else a[2] != b[2] for a, b in picks]
    one, other = pairs[int(np.argmax(differ))]
    row = described(first, table, replace(one, picked=None, gold=None))
    del row["value"]
    if one.picked and other.picked:
        row |= {"first": one.picked.text, "second": other.picked.text}
        row |= {"question": one.picked.question} if one.picked.question else {}
        return row | ({"gold": one.gold.text} if one.gold else {})
    return row | {"first": one.value, "second": other.value}


def _observed_at(job: FinishedJob, place: int) -> tuple[pa.Table, list[Observation]]:
    part, row = divmod(int(place), job.manifest.rows_per_part)
    for table in job.batches([part]):
        if row < len(table):
            break
        row -= len(table)
    table = table.slice(row, 1)
    return table, list(observe(job, table))
