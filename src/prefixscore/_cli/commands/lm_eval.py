import importlib
import importlib.util
import sys
from unittest import mock

import typer

from prefixscore._errors import UsageError


def lm_eval(context: typer.Context) -> None:
    """Run lm-eval's own command line, with `--model prefixscore` available."""
    if importlib.util.find_spec("lm_eval") is None:
        raise UsageError("this command needs the eval extra: pip install '.[eval]'")
    importlib.import_module("prefixscore.harness")
    from lm_eval.__main__ import cli_evaluate

    with mock.patch.object(sys, "argv", ["lm-eval", *context.args]):  # it takes no arguments
        cli_evaluate()
