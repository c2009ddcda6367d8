"""Two jobs over the same rows, compared row by row."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._labels.observation import Observation
from prefixscore._report.compare.alignment import RowPair, aligned
from prefixscore._report.compare.matching import counterparts, paired_questions
from prefixscore._report.compare.paired import Paired
from prefixscore._report.figures import Figures, Leaders, group_names
from prefixscore._report.finished import FinishedJob
from prefixscore._report.observations import TOTAL_LOSS, described, makes_picks, value_name

_ACCURACY = "accuracy"


class GoldConflict(Exception):
    """The jobs' gold names different candidates of one row, so no accuracy can be compared."""

    def __init__(self, job: str, example: Figures) -> None:
        self.job, self.example = job, example


@dataclass(slots=True)
class _Row:
    first: float = 0
    second: float = 0
    count: int = 0
    """How many values those two are the sums of."""
    disagreement: tuple[Observation, Observation] | None = None


def check_comparable(first: FinishedJob, second: FinishedJob) -> None:
    jobs = f"{first.name} and {second.name}"
    both_pick = makes_picks(first) and makes_picks(second)
    if first.manifest.task != second.manifest.task and not both_pick:
        raise UsageError(f"{jobs} are a {first.manifest.task} and a {second.manifest.task} job")
    if not (makes_picks(first) or value_name(first)):
        raise UsageError(f"{first.manifest.task} jobs have no result that can be compared")
    if first.manifest.rows != second.manifest.rows:
        counts = f"{first.manifest.rows:,} and {second.manifest.rows:,}"
        raise UsageError(f"{jobs} are over different rows: they have {counts}")


def compare(*jobs: FinishedJob, by: str | None, shown: int, by_gold: bool = True) -> Figures:
    """Accuracies are compared if both jobs have one, and otherwise their values."""
    judged = by_gold and all(job.has_accuracy for job in jobs)
    first, second = (replace(job.settled, measure=_fair_measure(*jobs)) for job in jobs)
    measure = _ACCURACY if judged else value_name(second) and value_name(first)
    if not makes_picks(first) and value_name(first) != value_name(second):
        raise UsageError(f"only one of {first.name} and {second.name} has gold that can be read")
    whole, groups = Paired(), defaultdict[str, Paired](Paired)
    disagreements, widest = 0, Leaders(shown, lambda row: abs(row.second - row.first))
    with aligned(first, second) as pairs:
        for table in first.batches():
            rows = [_compared(first, second.name, table, pair, measure) for pair in pairs(table)]
            columns = np.array([(row.first, row.second, row.count) for row in rows], float).T
            whole.add(*columns[:, columns[2] > 0])
            names = np.array(group_names(table, by) if by else [], object)
            for name in set(names):
                groups[name].add(*columns[:, (columns[2] > 0) & (names == name)])

            found = [row for row in rows if row.disagreement]
            disagreements += len(found)
            widest.offer(found, partial(_disagreement, first, table, judged))

    figures = {"measure": measure, **whole.figures(are_shares=judged)}
    figures["disagreements"] = disagreements
    if judged:
        figures.update(only_first_right=whole.first_higher, only_second_right=whole.second_higher)
    figures["examples"] = widest.rows
    if by and measure:
        each = {name: groups[name].figures(are_shares=judged) for name in sorted(groups)}
        figures |= {"by": by, "groups": each}
    return figures


def _fair_measure(first: FinishedJob, second: FinishedJob) -> str | None:
    """A loss is per token, so it cannot compare models that cut a text into other tokens."""
    if first.manifest.task == "perplexity":
        return "bits_per_byte"
    if first.manifest.task == "loss" and first.manifest.revision != second.manifest.revision:
        tokens = first.totals.tally["weight"], second.totals.tally["weight"]
        return TOTAL_LOSS if tokens[0] != tokens[1] else None
    return None


def _compared(
    job: FinishedJob, other_job: str, table: pa.Table, pair: RowPair, measure: str | None
) -> _Row:
    row, judged = _Row(), measure == _ACCURACY
    questions = paired_questions(*pair)
    if all(pair) and not questions and not all(own[0].offer.question for own in pair):
        raise UsageError(
            f"{job.name} and {other_job} cannot be compared: no one question of the decide job has "
            "the candidates of the score job"
        )
    for one, other in questions:
        both_judged = judged and one.right is not None and other.right is not None
        values = (bool(one.right), bool(other.right)) if judged else (one.value, other.value)
        if both_judged or (measure and not judged):
            row.first, row.second = row.first + values[0], row.second + values[1]
            row.count += 1
        differ = values[0] != values[1]
        if labels := other.offer.labels:
            places = counterparts(one, other)
            if both_judged and _golds_differ(one, other, places):
                golds = (s._replace(picked=s._replace(right=False).truth) for s in (one, other))
                raise GoldConflict(other_job, _example(job, table, *golds, judged=False))
            ours = {labels[places[pick]] if pick in places else None for pick in one.picks}
            differ = ours != {labels[pick] for pick in other.picks}
        # Of a row's questions, the one to show is one that only one job got right.
        if differ and (not row.disagreement or (both_judged and one.right != other.right)):
            row.disagreement = one, other
    return row


def _golds_differ(one: Observation, other: Observation, places: dict[int, int]) -> bool:
    ours = {places[place] for place in one.rights if place in places}
    return ours != set(other.rights).intersection(places.values())


def _disagreement(job: FinishedJob, table: pa.Table, judged: bool, row: _Row) -> Figures:
    assert row.disagreement
    return _example(job, table, *row.disagreement, judged=judged)


def _example(
    job: FinishedJob, table: pa.Table, one: Observation, other: Observation, *, judged: bool
) -> Figures:
    row = described(job, table, one if judged else one._replace(right=None))
    del row["value"]
    if one.offer.labels:
        return row | {"first": row.pop("picked"), "second": other.text_of(other.picked)}
    return row | {"first": one.value, "second": other.value}
