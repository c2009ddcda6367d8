"""What every batch command does once it has its task."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Annotated, Any

import typer

from prefixscore._batch.executor import Executor, InProcess
from prefixscore._batch.job import JobOptions, run_job
from prefixscore._batch.preview import preview
from prefixscore._cli.display import print_lines, print_summary, progress_display
from prefixscore._cluster.pool import rehearsed_gpus
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.formats import FORMATS
from prefixscore._model import Model, ModelOptions
from prefixscore._table.task import Task

Input = Annotated[
    str, typer.Argument(metavar="INPUT", help=f"A file, folder, glob or URL of {FORMATS}.")
]
Output = Annotated[
    str | None,
    typer.Argument(metavar="OUTPUT", help="A folder or URL for the results. --preview needs none."),
]
SettingsFile = Annotated[
    str | None,
    typer.Option(metavar="FILE", help="A JSON object of ratios, such as an OmniVoice config."),
]

_HOW_TO_RESUME = "Finished parts are kept: run the command again, without --overwrite, to resume."


def run_batch(
    source: str, output: str | None, model: ModelOptions, task: Task[Any], job: JobOptions
) -> None:
    """Run a job with a progress display, and print its summary. Raises unless it succeeded."""
    if job.preview:
        print_lines(preview(source, Model(model), task, job))
        return
    if output is None:
        raise UsageError("OUTPUT is missing: name a folder for the results, after INPUT")
    began = time.time()
    try:
        with progress_display() as progress:
            summary = run_job(source, output, model, task, job, partial(_executor, job), progress)
    except KeyboardInterrupt:
        print(f"prefixscore: stopped. {_HOW_TO_RESUME}", file=sys.stderr)
        raise typer.Exit(130) from None
    except RunError as error:
        raise RunError(f"{error}. {_HOW_TO_RESUME}") from error

    print_summary(summary, task, output, progress.rate, time.time() - began)
    failed = summary.failures.total()
    if failed == summary.rows:
        raise RunError("every row failed")
    if failed and job.strict:
        raise RunError(f"{failed:,} of the rows failed, and --strict is set")


@contextmanager
def _executor(job: JobOptions, model: Model) -> Iterator[Executor]:
    rehearsed = rehearsed_gpus(model.options.device, job.gpus_per_actor, job.actors)
    if job.no_ray:
        yield InProcess(model, rehearses=rehearsed > 0)
        return
    from prefixscore._cluster.startup import connected

    with connected(logical_gpus=rehearsed) as private:
        from prefixscore._cluster.pipeline import RayExecutor

        yield RayExecutor(model.options.device, job, private=private)
