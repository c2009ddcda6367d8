"""The batch job as a function. The command line is a thin layer over it."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from prefixscore._batch.executor import Executor, InProcess, Workers
from prefixscore._batch.job import run_job
from prefixscore._batch.options import JobOptions, job_options_of
from prefixscore._batch.progress import ProgressDisplay, per_second, progress_display
from prefixscore._batch.store.summary import Summary, aligned, summary_of
from prefixscore._batch.store.totals import Totals
from prefixscore._cluster.pool import rehearsed_gpus
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.examples import with_examples
from prefixscore._inputs.formats.text import read_text
from prefixscore._inputs.locations import as_shown
from prefixscore._model import Model, ModelOptions
from prefixscore._option_files import read_option_files
from prefixscore._options import taken
from prefixscore._preview import preview
from prefixscore._table.task import Task
from prefixscore.tasks._score.task import ScoreTask

HOW_TO_RESUME = "Finished parts are kept: run the command again, without --overwrite, to resume."
_TURN = threading.RLock()
"""Ray's connection and settings, and the dtype in which a model loads, belong to the process."""


class FailedRowsError(RunError):
    """The job finished, but all its rows failed, or some did and it is strict."""

    def __init__(self, message: str, summary: Summary) -> None:
        super().__init__(message)
        self.summary = summary


def run(
    input: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    model: str | os.PathLike[str],
    task: Task[Any] | None = None,
    **flags: Any,
) -> Summary:
    """Run or resume a batch job, as the command line does. `task` is `ScoreTask()` by default.

    Any flag of the command is a keyword, such as `no_ray=True`. It raises `UsageError` where the
    command exits with 2, and `RunError` where it exits with 1. Threads take turns.
    """
    if not isinstance(model, str | os.PathLike):
        raise UsageError("a job needs the model's name or folder; save it first, or use Scorer")
    task = task or ScoreTask()
    if isinstance(template := flags.get("chat_template"), os.PathLike):
        flags["chat_template"] = read_text(os.fspath(template), None)
    flags = {name: os.fspath(v) if isinstance(v, os.PathLike) else v for name, v in flags.items()}
    read_option_files(task, flags, flags.get("encoding"))
    if task.name.startswith("samples"):
        flags.setdefault("device", "cpu")  # it takes no GPU from a cluster that has some
    for name in {"device", "dtype"} & flags.keys():
        flags[name] = str(flags[name]).removeprefix("torch.")
    options = ModelOptions(os.fspath(model), **taken(ModelOptions, flags))
    kind = job_options_of(type(task))
    job, task = kind(**taken(kind, flags)), replace(task, **taken(task, flags))
    if flags:
        raise TypeError(f"run() got an unexpected keyword argument {min(flags)!r}")
    with _TURN:
        return run_with_options(os.fspath(input), os.fspath(output), options, task, job)


def run_with_options(
    source: str, output: str, options: ModelOptions, task: Task[Any], job: JobOptions
) -> Summary:
    if job.preview:
        model, task = Model(options), with_examples(task, job)
        print(aligned(preview(source, model, task, job)))
        return summary_of(task, Totals())
    began = time.time()
    try:
        with progress_display() as progress:
            progress.step(f"Finding the model {options.model}")
            model, task = Model(options), with_examples(task, job)
            with _workers(job, model, progress) as workers:
                totals = run_job(source, output, model, task, job, workers, progress)
    except RunError as error:
        raise RunError(f"{error}. {HOW_TO_RESUME}") from error

    lines = [("Output", as_shown(output))]
    if progress.rate:
        whole = f"{time.time() - began:,.0f} s in all, with start-up"
        lines.insert(0, ("Speed", f"{per_second(progress.rate)}; {whole}"))
    summary = summary_of(task, totals, lines)
    if summary.failed == summary.rows:
        cause = totals.failures.most_common(1)[0][0]
        raise FailedRowsError(f"every row failed, most often with: {cause}", summary)
    if summary.failed and job.strict:
        raise FailedRowsError(
            f"{summary.failed:,} of the rows failed, and --strict is set", summary
        )
    return summary


@contextmanager
def _workers(job: JobOptions, model: Model, progress: ProgressDisplay) -> Iterator[Workers]:
    rehearsed = rehearsed_gpus(model.options.device, job.gpus_per_actor, job.actors)
    if job.no_ray:
        yield Workers(lambda: InProcess(model, rehearses=rehearsed > 0))
        return
    from prefixscore._cluster.startup import prepared

    with prepared() as connect, ExitStack() as stack:

        def start() -> Executor:
            private = stack.enter_context(connect(logical_gpus=rehearsed))
            from prefixscore._cluster.pipeline import RayExecutor

            executor = RayExecutor(model, job, private=private)
            stack.enter_context(progress.asking(executor.wait.reason))
            return executor

        yield Workers(start)
