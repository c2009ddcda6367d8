"""What every task provides. A task is a frozen dataclass of options, with no state of its own."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import pyarrow as pa

from prefixscore._errors import RowError, UsageError
from prefixscore._model import Model
from prefixscore._options import check_options, option

Row = Mapping[str, Any]
Rows = Iterable[Row | RowError]
"""A row that could not be read stands as its error."""
Result = dict[str, Any]
"""A value for each of the task's result fields, and optionally `warnings`."""


class Sized(Protocol):
    @property
    def size(self) -> int:
        """Its tokens, by which rows are gathered into calls of bounded memory."""


Prepared = TypeVar("Prepared", bound=Sized)


@dataclass(frozen=True, kw_only=True)
class Task(ABC, Generic[Prepared]):
    """A task's fields are public. Its methods are for `Scorer` and the pipeline alone."""

    _name: ClassVar[str]
    _most_rows: ClassVar[int] = 1 << 16
    """In a part that is sized by its tokens."""

    column_prefix: str = option("", help="Put this before the name of every added column.")

    def __post_init__(self) -> None:
        check_options(self)

    @abstractmethod
    def _required_columns(self) -> list[tuple[str, ...]]:
        """For each value that a row must have, the columns that may hold it."""

    def _optional_columns(self) -> list[str]:
        return []

    @abstractmethod
    def _result_fields(self) -> list[pa.Field]: ...

    @abstractmethod
    def _check(self, model: Model) -> None:
        """Raise `UsageError` if the model will not do. Runs before Ray starts: load no weights."""

    @abstractmethod
    def _load(self, model: Model) -> None:
        """Load what `_run` needs, so that a failure shows at the start."""

    @abstractmethod
    def _prepare(self, model: Model, rows: Rows) -> Iterator[Prepared | RowError]:
        """Check and tokenise the rows, in order. This also works before `_load`."""

    @abstractmethod
    def _run(self, model: Model, rows: Sequence[Prepared]) -> pa.Table:
        """The result fields, `warnings` and `error`, with a row for each of `rows`."""

    def _cost(self, rows: Sequence[Prepared]) -> int:
        """About how many tokens the model computes for these rows together."""
        return sum(row.size for row in rows)

    def _reads_logits(self, model: Model) -> bool:
        return True

    def _settings(self) -> dict[str, Any]:
        """The options that decide the results, as JSON values. A resume must repeat them."""
        return asdict(self)

    def _tally(self, table: pa.Table) -> Counter[str]:
        """Sums over the good rows of an output table, which add up across parts."""
        return Counter()

    def _report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        """The summary's lines, as (label, text), from the added-up tallies."""
        return []

    def _columns(self) -> list[str]:
        required = [name for names in self._required_columns() for name in names]
        return list(dict.fromkeys([*required, *self._optional_columns()]))

    def _result_schema(self) -> pa.Schema:
        always = [pa.field("warnings", pa.list_(pa.string())), pa.field("error", pa.string())]
        return pa.schema([*self._result_fields(), *always])

    def _added_schema(self) -> pa.Schema:
        return pa.schema(f.with_name(self.column_prefix + f.name) for f in self._result_schema())

    def _tabulate(self, outcomes: Iterable[Result | RowError]) -> pa.Table:
        """What `_run` gives, from a value for each row."""
        rows = [{"error": str(row)} if isinstance(row, RowError) else row for row in outcomes]
        return pa.Table.from_pylist([{"warnings": []} | row for row in rows], self._result_schema())

    def _check_columns(self, names: Collection[str], where: str) -> None:
        for choices in self._required_columns():
            if not any(name in names for name in choices):
                wanted, found = " or ".join(map(repr, choices)), ", ".join(map(repr, names))
                raise UsageError(f"{where} has no column {wanted}; it has {found or 'none'}")
        check_unused(self._added_schema().names, names, where)


def check_unused(added: Collection[str], names: Collection[str], where: str) -> None:
    for name in added:
        if name in names:
            raise UsageError(
                f"{where} already has a column {name!r}, which would be overwritten; "
                "choose other names for the added columns with --column-prefix"
            )
