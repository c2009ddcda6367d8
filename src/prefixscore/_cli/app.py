"""The entry point, and the one place where errors become messages and exit statuses."""

import importlib
import io
import logging
import pkgutil
import signal
import sys

import typer

from prefixscore._cli import commands
from prefixscore._errors import RunError, UsageError
from prefixscore._model import quiet_libraries


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Score candidates after a prompt, never computing a shared prefix twice.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    for module in pkgutil.iter_modules(commands.__path__):
        importlib.import_module(f"{commands.__name__}.{module.name}").register(app)
    return app


def run(arguments: list[str]) -> int:
    """Run one command line, and give its exit status."""
    try:
        build_app()(arguments, prog_name="prefixscore")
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
    log.addHandler(logging.StreamHandler())
    log.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    sys.exit(run(sys.argv[1:]))
