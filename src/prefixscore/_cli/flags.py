"""Makes flags of option dataclasses, so that each option is declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from prefixscore._options import flag


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn each parameter that is typed as a dataclass into flags for that class's options.

    For a list of a dataclass, the first flag may be repeated, and each value makes one item.
    """
    own = inspect.signature(command).parameters
    lists = {name for name, p in own.items() if get_origin(p.annotation) is list}
    kinds = {n: get_args(p.annotation)[0] if n in lists else p.annotation for n, p in own.items()}
    groups: dict[str, Any] = {name: kind for name, kind in kinds.items() if is_dataclass(kind)}
    plain = [p for name, p in own.items() if name not in groups]
    flags = {name: list(_flags(group, repeated=name in lists)) for name, group in groups.items()}

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built = {}
        for name, group in groups.items():
            given = {p.name: values.pop(p.name) for p in flags[name]}
            if name in lists:
                first = flags[name][0].name
                built[name] = [group(**given | {first: value}) for value in given[first]]
            else:
                built[name] = group(**given)
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in plain]
    parameters += [p for group in flags.values() for p in group]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {p.name: p.annotation for p in parameters}
    return call


def _flags(group: Any, *, repeated: bool) -> Iterator[inspect.Parameter]:
    hints = get_type_hints(group)
    if repeated:
        first = fields(group)[0].name
        hints[first] = GenericAlias(list, hints[first])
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
