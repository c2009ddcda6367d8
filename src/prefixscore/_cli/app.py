"""The entry point, and the one place where errors become messages and exit statuses."""

import gc
import io
import logging
import signal
import sys
from collections import deque
from functools import cache
from importlib.metadata import version
from typing import Annotated, Any

import typer

from prefixscore._cli.commands import export, fit, lm_eval, report, serve, tasks, verify
from prefixscore._cli.flags import with_flags
from prefixscore._errors import RunError, UsageError
from prefixscore._model import quiet_libraries

_log = logging.getLogger(__name__)


@cache
def command_line() -> Any:
    """The parser of all the commands."""
    app = typer.Typer(
        help="Score candidates after a prompt, never computing a shared prefix twice.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback()(_options)
    tasks.register(app)
    for command in (export.export, fit.fit, report.report, serve.serve, verify.verify):
        app.command()(with_flags(command))
    passed_on = {"allow_extra_args": True, "ignore_unknown_options": True}
    app.command(context_settings=passed_on, add_help_option=False)(lm_eval.lm_eval)
    return typer.main.get_command(app)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"prefixscore {version('prefixscore')}")
        raise typer.Exit


def _options(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _warn_of_repeats(command: Any, arguments: list[str]) -> None:
    """The parser lets the last value of a flag win without a word."""
    words = iter(arguments)
    while hasattr(command, "commands"):
        command = command.commands.get(next(words, None))
    options = {name: p for p in getattr(command, "params", ()) for name in p.opts if name[0] == "-"}
    given: dict[str, str | None] = {}
    for word in words:
        name, equals, joined = word.partition("=")
        if name in options and not options[name].is_flag:
            value = joined if equals else next(words, None)
            if given.get(name, value) != value and not options[name].multiple:
                _log.warning("%s is given twice: %r replaces %r.", name, value, given[name])
            given[name] = value


class _Once(logging.Filter):
    def __init__(self) -> None:
        super().__init__()
        self._said: deque[str] = deque(maxlen=100)

    def filter(self, record: logging.LogRecord) -> bool:
        if new := record.getMessage() not in self._said:
            self._said.append(record.getMessage())
        return new


def run(arguments: list[str]) -> int:
    """Run one command line, and give its exit status."""
    try:
        _warn_of_repeats(command_line(), arguments)
        command_line()(arguments, prog_name="prefixscore")
    except (UsageError, RunError) as error:
        print(f"prefixscore: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except SystemExit as stop:
        if not isinstance(stop.code, int | None):
            raise
        return stop.code or 0
    return 0


def main() -> None:
    quiet_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a summary quotes the user's text
    log = logging.getLogger("prefixscore")
    log.addHandler(handler := logging.StreamHandler())
    if sys.argv[1:2] != ["serve"]:
        handler.addFilter(_Once())
    log.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    status = run(sys.argv[1:])
    gc.freeze()  # or Python spends a second or two searching the libraries for garbage
    sys.exit(status)
