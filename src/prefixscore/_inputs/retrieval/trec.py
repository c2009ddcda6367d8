"""Runs and judgements, read as trec_eval reads them. A line that it would misread is refused."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.delimited import DelimitedShard, scan_delimited
from prefixscore._inputs.formats.shard import Wanted
from prefixscore._inputs.formats.text import encoding_of, open_text
from prefixscore._inputs.locations import Location
from prefixscore._inputs.watching import reading
from prefixscore._labels.trec import trec_order

_HEADER = ["query-id", "corpus-id", "score"]

Qrels = dict[str, dict[str, int]]
"""For each query, the grade of each judged document."""


class Hit(NamedTuple):
    score: float
    line: int


def read_run(run: Location, depth: int, wanted: Wanted) -> dict[str, dict[str, Hit]]:
    """Each query's best documents, best first. The lines may come in any order."""
    found: dict[str, dict[str, Hit]] = defaultdict(dict)
    with reading(run):
        for line, cells in _lines(run, wanted):
            if len(cells) != 6 or math.isnan(score := _number(cells[4])):
                raise _malformed(run, line, cells, "QUERY Q0 DOCUMENT RANK SCORE TAG")
            hits, document = found[cells[0]], cells[2]
            if document in hits:
                raise UsageError(
                    f"lines {hits[document].line} and {line} of {run} both give the document "
                    f"{document!r} to the query {cells[0]!r}"
                )
            hits[document] = Hit(score, line)
            if len(hits) > 2 * depth:  # a run may be far deeper than what is wanted of it
                found[cells[0]] = _best(hits, depth)
    if not found:
        raise UsageError(f"the run {run} is empty")
    return {query: _best(hits, depth) for query, hits in found.items()}


def read_qrels(files: Sequence[Location], wanted: Wanted) -> Qrels:
    qrels: Qrels = defaultdict(dict)
    for file in files:
        with reading(file):
            for line, query, document, grade in _judgements(file, wanted):
                if (earlier := qrels[query].setdefault(document, grade)) != grade:
                    raise UsageError(
                        f"line {line} of {file} grades the document {document!r} {grade} for the "
                        f"query {query!r}, and an earlier line grades it {earlier}"
                    )
    return dict(qrels)


def _best(hits: dict[str, Hit], depth: int) -> dict[str, Hit]:
    names = list(hits)
    order = trec_order(names, [hit.score for hit in hits.values()])
    return {names[place]: hits[names[place]] for place in order[:depth]}


def _judgements(file: Location, wanted: Wanted) -> Iterator[tuple[int, str, str, int]]:
    """From BEIR's table, which has a header, or from TREC's lines."""
    table = scan_delimited(file, replace(wanted, columns=_HEADER, required=list(zip(_HEADER))))
    assert isinstance(table, DelimitedShard)
    names, places = table.schema.names, {3: [0, 1, 2], 4: [0, 2, 3]}
    form, lines = "QUERY 0 DOCUMENT GRADE", _lines(file, wanted)
    if set(_HEADER) <= set(names):
        form, places = " ".join(names), {len(names): list(map(names.index, _HEADER))}
        lines = ((line, cells) for line, cells, _ in table.records(file))
    for line, cells in lines:
        taken = [cells[place].strip() for place in places.get(len(cells), ())]
        grade = _number(taken[2]) if taken and all(taken) else math.nan
        if not (grade.is_integer() and abs(grade) < 2**31):
            raise _malformed(file, line, cells, f"{form}, with a whole number as its grade")
        places = {len(cells): places[len(cells)]}  # or a line that lost a field would pass
        yield line, taken[0], taken[1], int(grade)


def _lines(file: Location, wanted: Wanted) -> Iterator[tuple[int, list[str]]]:
    with open_text(file, encoding_of(file, wanted.encoding)[0]) as text:
        for number, line in enumerate(text, 1):
            if cells := line.removeprefix("\ufeff").split():  # files that were joined keep a BOM
                yield number, cells


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _malformed(file: Location, line: int, cells: list[str], form: str) -> UsageError:
    return UsageError(f"line {line} of {file} is not {form}: it is {' '.join(cells)!r:.120}")
