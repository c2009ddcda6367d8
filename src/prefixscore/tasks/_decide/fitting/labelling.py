"""What is settled before the model encodes anything: how gold is read, and what is to be fitted."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._labels.gold_task import HOW_TO_SETTLE, WITH_GOLD, tally_readings
from prefixscore._table.rows import readable_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Row
from prefixscore.tasks._decide.fitting.encode import FEWEST_STATES, EncodeTask, Planned, state_key
from prefixscore.tasks._decide.readout.spec import Readout
from prefixscore.tasks._decide.scope import closed_list


@dataclass
class _Asked:
    """One question's rows."""

    states: set[str] = field(default_factory=set)
    options: Counter[str] = field(default_factory=Counter)
    shortest: tuple[float, str] = (float("inf"), "")


def settle(tables: Iterable[pa.Table], task: EncodeTask) -> tuple[EncodeTask, str]:
    """The settled task with its plan, and its formats in words for the head's report."""
    tally: Counter[str] = Counter()
    asked = defaultdict[tuple[str, str], _Asked](_Asked)
    failure = None

    def count(row: Row) -> None:
        state, questions = task.state_of(row).text, task.labelled_questions(row)
        for question, found in [(question, question.gold_readings()) for question in questions]:
            tally[WITH_GOLD] += 1
            tally.update(tally_readings(task.gold_group(question), found, lambda _: {}))
            own = asked[question.type, question.text]
            own.states.add(key := state_key(state))
            own.options.update(question.descriptions)
            own.shortest = min(own.shortest, (len(state), key))

    for table in tables:
        for outcome in each(count, readable_rows(table, input_columns(task), task.max_row_mb)):
            if isinstance(outcome, RowError):
                failure = failure or outcome
    verdict = task.verdict(tally)
    if doubt := next(verdict.doubt_texts(), None):
        raise UsageError(doubt)
    if not verdict.judged:
        cause = f"no gold names a candidate. {HOW_TO_SETTLE}" if tally else failure
        raise UsageError(f"there is nothing to fit on: {cause}")
    if not (plan := list(_plan(asked))):
        raise too_few_states(max(len(own.states) for own in asked.values()))
    left_out = verdict.left_out
    note = f"read {verdict}" + f"; {left_out:,} questions do not fit that" * bool(left_out)
    return replace(task.settled(tally), _plan=plan), note


def too_few_states(count: int) -> UsageError:
    return UsageError(
        f"only {count} different states are usable for a question; fitting needs at least "
        f"{FEWEST_STATES}, and several for each label to fit well"
    )


def _plan(asked: dict[tuple[str, str], _Asked]) -> Iterator[Planned]:
    """A classifier for each question that recurs with its options, and rankers for the rest."""
    others = defaultdict[str, set[str]](set)
    for (kind, text), own in sorted(asked.items()):
        recurs = min(len(own.states), own.options.total() / len(own.options)) >= FEWEST_STATES
        if recurs and (labels := closed_list(own.options)):
            # Any mix between 0 and 1 encodes both kinds of vector, for the fit to choose from.
            carrier = own.shortest[1] if kind != "boolean" else None
            yield Planned(Readout(kind, text, labels, mix=0.5), carrier)
        else:
            others[kind] |= own.states
    for kind, states in others.items():
        if len(states) >= FEWEST_STATES:
            yield Planned(Readout(kind), None)
