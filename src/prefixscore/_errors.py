"""The three ways in which things go wrong. Each message is written for the user to read."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

_Result = TypeVar("_Result")


class RowError(ValueError):
    """One row cannot be scored; the others are not affected.

    The message reads "cause: detail". A run's summary counts failures by the cause.
    """


class UsageError(ValueError):
    """The call is wrong, or an input or model is unusable. The command line exits with 2."""


class RunError(RuntimeError):
    """A sound job could not finish. The command line exits with 1."""


def each(
    step: Callable[..., _Result], rows: Iterable[Any], *more: Iterable[Any]
) -> Iterator[_Result | RowError]:
    """`map` over rows. One that fails, now or earlier, goes on as its error."""
    for row, *others in zip(rows, *more, strict=True):
        try:
            yield row if isinstance(row, RowError) else step(row, *others)
        except RowError as error:
            yield error.with_traceback(None)  # its frames would keep the row's tokens alive


def or_raise(outcome: _Result | RowError) -> _Result:
    if isinstance(outcome, RowError):
        raise outcome
    return outcome


@contextmanager
def reworded(
    before: str, *caught: type[Exception], after: str = "", to: type[Exception] = UsageError
) -> Iterator[None]:
    """Raise an error of ours that quotes the one caught. A `UsageError` says enough as it is."""
    try:
        yield
    except UsageError:
        raise
    except caught as error:
        raise to(f"{before}{first_line(error)}{after}") from error


def not_finite(what: str = "score") -> RowError:
    return RowError(f"non-finite {what}: the model gave NaN or infinity; try --dtype float32")


def check_finite(*values: Any, what: str = "score") -> None:
    """Fail a row for which the model gave these numbers, or arrays of them."""
    if not all(np.isfinite(value).all() for value in values):
        raise not_finite(what)


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
