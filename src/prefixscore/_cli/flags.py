"""Makes flags of option dataclasses, so that each option is declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import MISSING, fields, is_dataclass
from types import GenericAlias
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._labels.gold import parse_labels
from prefixscore._option_files import read_option_files
from prefixscore._options import flag
from prefixscore._text.escapes import read_typed
from prefixscore._text.nested import parsed_if_possible


def _pairs(name: str, example: str, pairs: list[str]) -> dict[str, Any]:
    options = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise UsageError(f"{name} takes KEY=JSON, such as {example}, not {pair}")
        options[key] = parsed_if_possible(text)  # or a word whose quotes the shell took
    return options


def _key_values(name: str, example: str) -> tuple[str, Any, Any, Any]:
    return name, list[str] | None, "KEY=JSON", functools.partial(_pairs, name, example)


# Options that are not typed as Python takes them: the flag, its type and name, and its reader.
_WRITTEN_OTHERWISE: dict[str, tuple[str, Any, Any, Any]] = {
    "chat_options": _key_values("--chat-option", "enable_thinking=true"),
    "processor_options": _key_values("--processor-option", "do_image_splitting=false"),
    "image_column": ("--image-column", list[str] | None, "COLUMN", list),
    "chat_template": ("--chat-template", str | None, "FILE", lambda path: read_text(path, None)),
    "gold_labels": ("--gold-labels", str | None, "A,B,...", parse_labels),
    "examples": ("--examples", str | None, "FILE", str),
    "rotations": ("--rotations", str | None, "N|all", str),
}
# A newline is hard to type in a shell, so these options take `\n` and `\t`.
_WITH_ESCAPES = (
    "template",
    "baseline",
    "context",
    "candidate",
    "candidate_prefix",
    "candidate_suffix",
)
# Options that a file may hold: the flag that names the file, and its help.
_IN_FILES = {
    "template": ("--template-file", "The template, exactly as this file has it."),
    "candidates": (
        "--candidates-file",
        "The same candidates for every row: one a line, or a JSON list.",
    ),
    "questions": ("--questions-file", "The same questions for every row, as a JSON list."),
    "settings": ("--settings", "A JSON object of ratios, such as an OmniVoice config."),
}
_keyword = functools.partial(inspect.Parameter, kind=inspect.Parameter.KEYWORD_ONLY)


def _as_python_takes(given: dict[str, Any]) -> dict[str, Any]:
    for key, (_, _, _, parse) in _WRITTEN_OTHERWISE.items():
        if given.get(key) is not None:
            given[key] = parse(given[key])
    for key in _WITH_ESCAPES:
        read = functools.partial(read_typed, flag(key))
        if typed := given.get(key):
            given[key] = read(typed) if isinstance(typed, str) else list(map(read, typed))
    return given


def with_flags(command: Callable[..., None], **narrowed: type) -> Callable[..., None]:
    """Turn each parameter that is typed as a dataclass into flags for that class's options.

    `narrowed` gives a parameter a class in place of its declared one. For a list of a dataclass,
    the first flag may be repeated, and each value makes one item.
    """
    own = inspect.signature(command).parameters
    lists = {name for name, p in own.items() if get_origin(p.annotation) is list}
    kinds = {n: get_args(p.annotation)[0] if n in lists else p.annotation for n, p in own.items()}
    kinds |= narrowed
    groups: dict[str, Any] = {name: kind for name, kind in kinds.items() if is_dataclass(kind)}
    plain = [p for name, p in own.items() if name not in groups]
    flags = {name: list(_flags(group, repeated=name in lists)) for name, group in groups.items()}

    @functools.wraps(command)
    def call(**values: Any) -> None:
        built, encoding = {}, values.get("encoding")
        for name, group in groups.items():
            given = _as_python_takes({p.name: values.pop(p.name) for p in flags[name]})
            read_option_files(group, given, encoding, flag)
            if name in lists:
                first = flags[name][0].name
                built[name] = [group(**given | {first: value}) for value in given[first]]
            else:
                built[name] = group(**given)
        command(**values, **built)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in plain]
    parameters = [p.replace(default=None) if p.name == "output" else p for p in parameters]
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
            usual = flag(field.name), hints[field.name], None, None
            name, kind, metavar, _ = _WRITTEN_OTHERWISE.get(field.name, usual)
            declared = typer.Option(
                name, help=field.metadata["help"], metavar=metavar, show_default=bool(field.default)
            )
            default = inspect.Parameter.empty if field.default is MISSING else field.default
            yield _keyword(field.name, default=default, annotation=Annotated[kind, declared])
        if field.name in _IN_FILES:
            name, text = _IN_FILES[field.name]
            file = Annotated[str | None, typer.Option(name, metavar="FILE", help=text)]
            yield _keyword(f"{field.name}_file", default=None, annotation=file)
