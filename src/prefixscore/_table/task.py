"""What a task provides, so that a `Scorer` can run it over a table."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar

import pyarrow as pa

from prefixscore._engine.trie.fans import joint_cost
from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._options import Options, option

Row = Mapping[str, Any]
Result = dict[str, Any]
"""A value for each of the task's result fields, and optionally a list of `warnings`."""


class Sized(Protocol):
    @property
    def size(self) -> int:
        """Its tokens, by which rows are gathered into batches of bounded memory."""


Prepared = TypeVar("Prepared", bound=Sized)


@dataclass(frozen=True, kw_only=True)
class Task(Options, ABC, Generic[Prepared]):
    """What to do with each row of a table: a frozen dataclass of options, with no state.

    A subclass writes the four abstract methods; docs/tasks.md has a whole example. One batch may
    be prepared while another runs, in other threads.
    """

    name: ClassVar[str] = "task"
    """What a job's manifest calls it."""
    _takes_classifier: ClassVar[bool] = False

    column_prefix: str = option("", help="Put this before the name of every added column.")
    max_row_mb: float = option(64, minimum=0, help="A larger row fails, and is not tokenised.")
    seed: int = option(0, help="Another seed makes other draws, such as the rows of --sample.")

    @abstractmethod
    def required_columns(self) -> list[tuple[str, ...]]:
        """For each value that a row must have, the columns that may hold it."""

    @abstractmethod
    def result_fields(self) -> list[pa.Field]:
        """The columns that it adds, apart from `warnings` and `error`."""

    @abstractmethod
    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterable[Prepared | RowError]:
        """Check and tokenise the rows. Give one item for each, in order, and a bad row's error."""

    @abstractmethod
    def run(self, model: Model, rows: Sequence[Prepared]) -> Iterable[Result | RowError] | pa.Table:
        """A result for each row of a batch. A table also has `warnings` and `error`."""

    def as_cells(self, result: Result) -> Result:
        """A result as the table holds it, where that differs from what Python callers get."""
        return result

    def optional_columns(self) -> list[str]:
        """Other columns that it reads where they are present."""
        return []

    def prompt_columns(self) -> list[str]:
        """The columns whose text starts a row, in that order. `--group-prefixes` sorts by them."""
        return [name for names in self.required_columns()[:1] for name in names]

    def for_columns(self, names: Collection[str]) -> Self:
        """This task as it applies to an input that has these columns."""
        return self

    def check(self, model: Model) -> None:
        """Raise `UsageError` if the model will not do. This comes before any weights load."""
        if not (self._takes_classifier and model.kind.is_classifier):
            model.kind.check_causal()

    def load(self, model: Model) -> None:
        """Load what `run` needs, so that a failure shows at the start. It may be called again."""
        classifies = self._takes_classifier and model.kind.is_classifier
        _ = model.classifier if classifies else model.engine

    def cost(self, rows: Sequence[Any]) -> int:
        """About how many tokens the model computes for these rows. It sizes a GPU's parts."""
        if all(hasattr(row, "fans") for row in rows):  # then shared prefixes count once
            return joint_cost([fan for row in rows for fan in row.fans])
        return sum(row.size for row in rows)

    def identity(self) -> dict[str, Any]:
        """The options that decide the results, as JSON values. A resume must repeat them."""
        return asdict(self)

    def tally(self, table: pa.Table) -> Counter[str]:
        """Sums over the good rows of an output table, which add up across parts."""
        return Counter()

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        """The summary's figures, from the added-up tallies."""
        return {}

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        """The summary's lines, as (label, text), from the added-up tallies."""
        return []
