"""Makes flags of option dataclasses, so that each option is declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from typing import Annotated, Any, get_type_hints

import typer

from prefixscore._options import flag


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is typed as a dataclass into flags for that class's options."""
    own = inspect.signature(command).parameters
    groups = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}
    plain = [p for name, p in own.items() if name not in groups]
    flags = {name: list(_flags(group)) for name, group in groups.items()}

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {}
        for name, group in groups.items():
            built[name] = group(**{p.name: values.pop(p.name) for p in flags[name]})
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in plain]
    parameters += [p for group in flags.values() for p in group]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    return call


def _flags(group: Any) -> Iterator[inspect.Parameter]:
    hints = get_type_hints(group)
    for field in fields(group):
        if "help" in field.metadata:
            declared = typer.Option(
                flag(field.name), help=field.metadata["help"], show_default=bool(field.default)
            )
            yield inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.default is MISSING else field.default,
                annotation=Annotated[hints[field.name], declared],
            )
