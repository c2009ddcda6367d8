"""How a whole input's gold is read. It is settled before the model encodes anything."""

from collections import Counter
from collections.abc import Iterable

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._labels.gold_task import HOW_TO_SETTLE, WITH_GOLD, tally_readings
from prefixscore._table.rows import readable_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Row
from prefixscore.tasks._decide.fitting.encode import EncodeTask


def settle_gold(tables: Iterable[pa.Table], task: EncodeTask) -> tuple[EncodeTask, str]:
    """The settled task, and its formats in words for the head's report."""
    tally: Counter[str] = Counter()
    failure = None

    def count(row: Row) -> None:
        questions = task.labelled_questions(row)
        for question, found in [(question, question.gold_readings()) for question in questions]:
            tally[WITH_GOLD] += 1
            tally.update(tally_readings(task.gold_group(question), found, lambda _: {}))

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
    left_out = verdict.left_out
    note = f"read {verdict}" + f"; {left_out:,} questions do not fit that" * bool(left_out)
    return task.settled(tally), note
