"""Lists what a user's program can depend on: names, signatures, flags and routes.

For a release, `python -m tests.release.surface > tests/cases/surface.json` pins them.
"""

import importlib
import inspect
import json
import tempfile

import typer

from prefixscore._cli.app import build_app as build_command_line
from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint
from prefixscore._model import ModelOptions
from tests.support import save_model, tiny_module

MODULES = ["prefixscore", *(f"prefixscore.{n}" for n in ("tasks", "samples", "harness", "serve"))]


def surface(model):
    """Each entry is one promise. An entry that starts with "needs" is a demand on the caller."""
    commands = typer.main.get_command(build_command_line())
    return sorted({*python_names(), *flags("prefixscore", commands), *routes(model)})


def python_names():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield from described(f"{module.__name__}.{name}", getattr(module, name))


def described(name, value):
    yield name
    is_error = inspect.isclass(value) and issubclass(value, Exception)
    if callable(value) and not is_error:
        for place, parameter in enumerate(inspect.signature(value).parameters.values()):
            yield f"{name}({parameter.name})"
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                yield f"{name}({parameter.name}) at {place}"
            if parameter.default is parameter.empty and "*" not in str(parameter):
                yield f"needs {name}({parameter.name})"
    for base in inspect.getmro(value) if inspect.isclass(value) else ():
        if not base.__module__.startswith("prefixscore"):
            yield f"{name} is a {base.__name__}"
            continue
        for member in (*vars(base), *getattr(base, "__annotations__", ())):
            if not member.startswith("_") or member in ("__call__", "__getitem__", "__len__"):
                yield from described(f"{name}.{member}", getattr(value, member, None))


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
        print(json.dumps(surface(save_model(folder, tiny_module())), indent=0))
