"""`--baseline sample`: each label's mean log-probability over some of a job's rows."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, takewhile
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._errors import RowError, UsageError, check_finite, each
from prefixscore._labels.asking.orders import score_orders
from prefixscore._labels.asking.task import AskingTask
from prefixscore._model import Model
from prefixscore._table.task import Result, Row, Task

MOST_ROWS, _FEWEST_ROWS = 256, 10


@dataclass(frozen=True, kw_only=True)
class SampledTotals(Task[Any]):
    """Asks rows as `task` does, and leaves the totals as they are. Only its tally is kept."""

    task: AskingTask[Any]

    @staticmethod
    def of(task: AskingTask[Any]) -> "SampledTotals":
        return SampledTotals(
            task=task, column_prefix=task.column_prefix, max_row_mb=task.max_row_mb
        )

    def required_columns(self) -> list[tuple[str, ...]]:
        return self.task.required_columns()

    def optional_columns(self) -> list[str]:
        return self.task.optional_columns()

    def result_fields(self) -> list[pa.Field]:
        """Under a name of the task's own, which the input is known not to have."""
        return [self.task.result_fields()[0].with_type(pa.list_(pa.list_(pa.float64())))]

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterable[Any]:
        return self.task.prepare(model, rows)

    def run(self, model: Model, rows: Sequence[Any]) -> Iterator[Result | RowError]:
        found, _ = score_orders(model, asked := [one for row in rows for one in row.asked])
        ends = np.cumsum([len(one.row.fan.branches) for one in asked])
        totals, [field] = iter(np.split(found.totals(), ends)), self.result_fields()

        def result(row: Any) -> Result:
            check_finite(*(own := [next(totals) for _ in row.asked]))
            return {field.name: own}

        return each(result, rows)

    def tally(self, table: pa.Table) -> Counter[str]:
        sums: dict[str, Any] = {"rows": len(table)}
        rows = table[self.column_prefix + self.result_fields()[0].name].to_pylist()
        for question, totals in enumerate(zip(*rows, strict=True)):
            sums |= {f"{question} {n}": total for n, total in enumerate(np.sum(totals, 0).tolist())}
        return Counter(sums)


def label_means(tally: Counter[str], failures: Iterable[str]) -> list[list[float]]:
    """For each question that a row is asked, the mean of each of its labels."""
    if (rows := tally["rows"]) < _FEWEST_ROWS:
        cause = f"--baseline sample needs {_FEWEST_ROWS} rows that can be scored, and found {rows}"
        raise UsageError("; ".join([cause, *islice(failures, 1)]))

    def means(question: int) -> list[float]:
        keys = takewhile(tally.__contains__, (f"{question} {n}" for n in count()))
        return [tally[key] / rows for key in keys]

    return list(takewhile(bool, map(means, count())))
