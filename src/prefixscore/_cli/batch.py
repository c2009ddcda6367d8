"""What every batch command does once it has its task."""

import sys
from typing import Annotated, Any

import typer

from prefixscore._batch.options import JobOptions
from prefixscore._errors import UsageError
from prefixscore._inputs.formats import FORMATS
from prefixscore._model import ModelOptions
from prefixscore._run import HOW_TO_RESUME, FailedRowsError, run_with_options
from prefixscore._table.task import Task

Input = Annotated[
    str, typer.Argument(metavar="INPUT", help=f"A file, folder, glob or URL of {FORMATS}.")
]
Output = Annotated[
    str | None,
    typer.Argument(metavar="OUTPUT", help="A folder or URL for the results. --preview needs none."),
]


def run_batch(
    source: Input, output: Output, model: ModelOptions, task: Task[Any], job: JobOptions
) -> None:
    """Run a job, and print its summary. Raises unless it succeeded."""
    if output is None and not job.preview:
        raise UsageError("OUTPUT is missing: name a folder for the results, after INPUT")
    try:
        summary = run_with_options(source, output or "", model, task, job)
    except KeyboardInterrupt:
        print(f"prefixscore: stopped. {HOW_TO_RESUME}", file=sys.stderr)
        raise typer.Exit(130) from None
    except FailedRowsError as error:
        print(error.summary)
        raise
    if not job.preview:
        print(summary)
