"""Runs the commands of docs/tutorial.md, and compares what they print with the page."""

import doctest
import inspect
import re
import shlex
import subprocess

import pytest
import typer
from fastapi.testclient import TestClient

from prefixscore._cli.commands.serve import serve
from prefixscore._cli.flags import with_flags
from prefixscore._http.app import build_app
from prefixscore._http.options import Endpoint, RequestLimits, ServeOptions
from prefixscore._model import ModelOptions
from tests.support import ROOT

PAGE = (ROOT / "docs/tutorial.md").read_text("utf-8")
DECIMAL = r"-?\d+\.\d{3,}(?:e-\d+)?"


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def commands_in(*consoles):
    """Each command's words, and the output that the page shows for it."""
    for block in consoles:
        for step in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
            command = re.match(r"('[^']*'|[^'\n])*", step)[0]  # a quoted word may span lines
            yield shlex.split(command), step.removeprefix(command)


def assert_shown(printed, shown):
    """`...` stands for any text, spacing is free, and long decimals may differ by rounding."""
    pieces = re.findall(rf"\.\.\.|{DECIMAL}|\S", shown)
    decimals = [piece for piece in pieces if re.fullmatch(DECIMAL, piece)]
    patterns = {"...": ".*?"} | dict.fromkeys(decimals, f"({DECIMAL})")
    pattern = r"\s*".join(patterns.get(piece, re.escape(piece)) for piece in pieces)
    found = re.fullmatch(pattern, printed.strip(), re.DOTALL)
    assert found, f"The page shows:{shown}\nThe command prints:\n{printed}"
    expected = pytest.approx(list(map(float, decimals)), abs=0.002)
    assert list(map(float, found.groups())) == expected


def application(flags):
    """What `serve` runs with these flags, but without Ray, which is slow to start."""

    def build(models: list[ModelOptions], options: ServeOptions, limits: RequestLimits):
        built.append(build_app(Endpoint(models, options, limits)))

    built, parser = [], typer.Typer()
    parser.command()(with_flags(build))
    parser(flags, standalone_mode=False)
    return built[0]


def test_the_tutorial_prints_what_it_shows(cli, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    defaults = inspect.signature(serve).parameters
    address = f"http://{defaults['host'].default}:{defaults['port'].default}"

    for words, shown in commands_in(*blocks("console")):
        match words:
            case ["prefixscore", "serve", *flags]:
                app, printed = application(flags), f"Ready {address}"
            case ["prefixscore", *arguments]:
                done = cli(*arguments)
                assert done.status == 0, done.err
                printed = done.out
            case ["curl", "-s", url, "-d", body] if url.startswith(f"{address}/"):
                with TestClient(app, base_url=address) as client:
                    printed = client.post(url, content=body).text
            case ["head" | "cat", *_]:
                printed = subprocess.check_output(words, text=True)
            case _:
                pytest.fail(f"this test cannot run {shlex.join(words)}")
        assert_shown(printed, shown)

    [python] = blocks("pycon")
    example = doctest.DocTestParser().get_doctest(python, {}, "tutorial", None, 0)
    assert doctest.DocTestRunner(verbose=False).run(example).failed == 0
    assert "<svg" in (tmp_path / "out/tickets.html").read_text("utf-8")
