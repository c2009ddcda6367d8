"""Options are dataclass fields that carry their help; the command line makes flags of them."""

from dataclasses import MISSING, field, fields
from functools import cache
from typing import Any, Literal, get_args, get_origin, get_type_hints

from prefixscore._errors import UsageError

_hints_of: Any = cache(get_type_hints)  # a lone call makes its task anew


def option(default: Any = MISSING, *, help: str, minimum: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "minimum": minimum})


class Options:
    """Holds each field to its minimum, or to the choices that its `Literal` type lists."""

    def __post_init__(self: Any) -> None:
        hints = _hints_of(type(self))
        for declared in fields(self):
            value, hint = getattr(self, declared.name), hints[declared.name]
            if value is None and declared.default is None:
                continue
            name, minimum = flag(declared.name), declared.metadata.get("minimum")
            if minimum is not None and value < minimum:
                raise UsageError(f"{name} must be at least {minimum}, not {value}")
            for kind in (hint, *get_args(hint)):
                if get_origin(kind) is Literal and value not in get_args(kind):
                    choices = ", ".join(get_args(kind))
                    raise UsageError(f"{name} must be one of {choices}, not {value!r}")


def taken(kind: Any, given: dict[str, Any]) -> dict[str, Any]:
    """Those of `given` that are fields of this dataclass. The others stay in it."""
    return {own.name: given.pop(own.name) for own in fields(kind) if own.name in given}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
