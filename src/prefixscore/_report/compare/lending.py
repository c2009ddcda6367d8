"""Judging one job by another's gold, which may name candidates by their place in that job."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._labels.gold_task import GOLD_OPTIONS, GoldTask
from prefixscore._labels.observation import Observation
from prefixscore._report.compare.alignment import RowPair, aligned
from prefixscore._report.compare.matching import named_alike, paired_questions
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import makes_picks
from prefixscore.tasks import ScoreTask

_QUESTIONS = "questions_column", "questions", "question", "multi_label"
_OFFERS = "candidates_column", "candidate", "candidates", "context", *_QUESTIONS


@contextmanager
def with_gold_of(lender: FinishedJob, job: FinishedJob) -> Iterator[FinishedJob]:
    flags = {name: getattr(lender.task, name, None) for name in GOLD_OPTIONS}
    if not makes_picks(job):
        if not lender.is_set_like(job, "documents_column"):
            raise UsageError(
                f"the gold of {lender.name} grades other documents than those of {job.name}; "
                "run that job's command again with its own --gold-column"
            )
        yield job.judged_by(**flags)
        return
    if lender.gold_column and lender.read_the_files_of(job) and lender.is_set_like(job, *_OFFERS):
        yield job.judged_by(**flags)
        return

    reader, reads_column = job, False
    if lender.gold_column:
        with suppress(UsageError):  # it lacks that column, or the labels do not fit its candidates
            reader, reads_column = job.judged_by(**flags), True
    column, is_score = f"the gold of {lender.name}", isinstance(job.task, ScoreTask)
    with aligned(reader.settled, lender.settled) as pairs:

        def extended(table: pa.Table) -> pa.Table:
            cells = [_cell(pair, reads_column, is_score) for pair in pairs(table)]
            return table.append_column(column, pa.array(cells, pa.string()))

        assert isinstance(job.task, GoldTask)
        task = replace(job.task, gold_column=column, gold_format="auto", gold_labels=None)
        yield replace(job, task=task, extended=extended)


def _cell(pair: RowPair, reads_column: bool, is_score: bool) -> str | None:
    """A row's gold, as flags or as each question's weight for every key."""
    golds: dict[str, Any] = {}
    for own, lent in paired_questions(*pair):
        if (gold := _moved(own, lent, reads_column)) is not None:
            weights = [gold.get(place, 0) for place in range(len(own.offer.labels))]
            if is_score:
                return json.dumps(weights)
            golds[own.offer.question] = dict(zip(own.offer.keys, weights, strict=True))
    return None if is_score else json.dumps({own.offer.question: None for own in pair[0]} | golds)


def _moved(own: Observation, lent: Observation, reads_column: bool) -> Mapping[int, float] | None:
    """The lender's gold in our order. If that was reworded, it is what we read in its column."""
    if not lent.has_gold:
        return None
    places = named_alike(lent.offer, own.offer)
    if all(place in places for place in lent.gold):
        return {places[place]: weight for place, weight in lent.gold.items()}
    is_in_order = all(theirs == ours for theirs, ours in places.items())
    is_as_long = len(lent.offer.labels) == len(own.offer.labels)
    return own.gold if own.has_gold and reads_column and is_in_order and is_as_long else None
