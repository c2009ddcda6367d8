from dataclasses import replace
from typing import Annotated

import typer

from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore.tasks._score.candidates_file import read_candidates
from prefixscore.tasks._score.task import ScoreTask

CandidatesFile = Annotated[
    str | None, typer.Option(help="The same candidates for every row: one a line, or a JSON list.")
]


def register(app: typer.Typer) -> None:
    app.command()(with_flags(score))


def score(
    source: Input,
    output: Output,
    model: ModelOptions,
    task: ScoreTask,
    job: JobOptions,
    candidates_file: CandidatesFile = None,
) -> None:
    """Score each row's candidates after its prompt."""
    run_batch(source, output, model, completed(task, candidates_file, job.encoding), job)


def completed(task: ScoreTask, candidates_file: str | None, encoding: str | None) -> ScoreTask:
    """`task` with the candidates of the file, if there is one."""
    candidates = read_candidates(candidates_file, encoding) if candidates_file else None
    return replace(task, candidates=candidates)
