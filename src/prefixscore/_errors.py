"""The three ways in which things go wrong. Each message is written for the user to read."""


class RowError(ValueError):
    """One row cannot be scored; the others are not affected.

    The message reads "cause: detail". A run's summary counts failures by the cause.
    """


class UsageError(ValueError):
    """The call is wrong, or an input or model is unusable. The command line exits with 2."""


class RunError(RuntimeError):
    """A sound job could not finish. The command line exits with 1."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
