"""Lists what a user's program can depend on: names, signatures, flags and routes.

For a release, `python -m tests.release.surface > tests/cases/surface.json` pins those that the
user docs show.
"""

import importlib
import inspect
import json
import re
import tempfile

from prefixscore._cli.app import command_line
from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint
from prefixscore._model import ModelOptions
from prefixscore.tasks import Task
from tests.support import ROOT, save_model, tiny_module

MODULES = ["prefixscore", *(f"prefixscore.{n}" for n in ("tasks", "samples", "harness", "serve"))]
RESULTS = ("CandidateScore", "ModelInfo", "Scores", "Summary", "TokenScore")  # only we make these
PROTOCOLS = ("__call__", "__getitem__", "__len__")


def surface(model):
    """Each entry is one promise. An entry that starts with "needs" is a demand on the caller."""
    return sorted({*python_names(), *flags("prefixscore", command_line()), *routes(model)})


def owner_of(demand):
    """The function or command that makes it."""
    return re.split(r"\(| -| <", demand.removeprefix("needs "))[0]


def documented(entries):
    """Those whose every name is exported, or stands as code in the user docs. And their demands."""
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = "\n".join(page.read_text() for page in pages if page.name != "design.md")
    shown = names_in(" ".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL)))
    shown |= {*PROTOCOLS, *(name for m in MODULES for name in importlib.import_module(m).__all__)}

    def is_shown(entry):
        if entry.startswith("needs "):
            entry = owner_of(entry)
        return names_in(re.sub(r" (takes|gives|at \d+|is a \w+|<\d+>)", "", entry)) <= shown

    return list(filter(is_shown, entries))


def names_in(code):
    """A flag and the keyword for it are one name."""
    return {word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", code)}


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def described(name, value):
    yield name
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"{name} is a {value.__base__.__name__}"
        return
    if callable(value) and name.rpartition(".")[2] not in RESULTS:
        yield from parameters(name, value)
    # A built-in task is there to be made and passed on. Its methods are promised on `Task`.
    if inspect.isclass(value) and Task not in value.__mro__[1:]:
        for base in (b for b in value.__mro__ if b.__module__.startswith("prefixscore")):
            for member in (*vars(base), *getattr(base, "__annotations__", ())):
                if not member.startswith("_") or member in PROTOCOLS:
                    yield from described(f"{name}.{member}", getattr(value, member, None))


def parameters(name, function):
    given = inspect.signature(function).parameters.values()
    for place, own in enumerate(p for p in given if p.name != "self" and "*" not in str(p)):
        yield f"{name}({own.name})"
        if own.kind is own.POSITIONAL_OR_KEYWORD:
            yield f"{name}({own.name}) at {place}"
        if own.default is own.empty:
            yield f"needs {name}({own.name})"


def flags(name, command):
    yield name
    for place, parameter in enumerate(command.params):
        is_flag = parameter.opts[0].startswith("-")
        for spelling in parameter.opts + parameter.secondary_opts if is_flag else [f"<{place}>"]:
            yield f"{name} {spelling}"
            if parameter.required:
                yield f"needs {name} {spelling}"
    for word, inner in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", inner)


def routes(model):
    schema = build_app(Endpoint([ModelOptions(model)])).openapi()

    def fields(part, seen=()):
        if isinstance(part, dict):
            if (target := part.get("$ref")) and target not in seen:
                named = schema["components"]["schemas"][target.rpartition("/")[2]]
                yield from fields(named, (*seen, target))
            for name, inner in part.get("properties", {}).items():
                yield name
                yield from (f"{name}.{field}" for field in fields(inner, seen))
            part = [inner for key, inner in part.items() if key != "properties"]
        for inner in part if isinstance(part, list) else ():
            yield from fields(inner, seen)

    for path, methods in schema["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route
            yield from (f"{route} takes {f}" for f in fields(operation.get("requestBody")))
            yield from (f"{route} gives {f}" for f in fields(operation["responses"].get("200")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(documented(surface(save_model(folder, tiny_module()))), indent=0))
