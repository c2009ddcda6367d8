"""Whatever a loader raises, as one plain message."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prefixscore._errors import UsageError, first_line


@contextmanager
def explained(failure: str, config: Callable[[], Any]) -> Iterator[None]:
    """`config` gives the model's config, or None while that is not loaded."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(f"{failure}: {_cause(error, config())}") from error


def _cause(error: Exception, config: Any) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its repository, which --trust-remote-code allows"
    if type(error).__name__ == "SafetensorError" or "PytorchStreamReader" in str(error):
        return f"a file of weights is cut short or damaged ({first_line(error)})"
    cause = first_line(error)
    if isinstance(error, ImportError):  # these name the package further down
        cause = " ".join(str(error.__cause__ or error).split())[:300]
    if settings := getattr(config, "quantization_config", None):
        return f"it is quantised with {dict(settings).get('quant_method')}, and {cause}"
    return cause
