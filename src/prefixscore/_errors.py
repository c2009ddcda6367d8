"""The three ways in which things go wrong. Each message is written for the user to read."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

NOT_FINITE = "the model gave NaN or infinity; try --dtype float32"


class RowError(ValueError):
    """One row cannot be scored; the others are not affected.

    The message reads "cause: detail". A run's summary counts failures by the cause.
    """


class UsageError(ValueError):
    """The call is wrong, or an input or model is unusable. The command line exits with 2."""


class RunError(RuntimeError):
    """A sound job could not finish. The command line exits with 1."""


def each(
    step: Callable[[_Item], _Result], rows: Iterable[_Item | RowError]
) -> Iterator[_Result | RowError]:
    """Take each row through a step. One that fails, now or earlier, goes on as its error."""
    for row in rows:
        try:
            yield row if isinstance(row, RowError) else step(row)
        except RowError as error:
            yield error.with_traceback(None)  # its frames would keep the row's tokens alive


def or_raise(outcome: _Result | RowError) -> _Result:
    if isinstance(outcome, RowError):
        raise outcome
    return outcome


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
