from dataclasses import replace
from typing import Annotated

import typer

from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore.tasks._decide.questions_file import read_questions
from prefixscore.tasks._decide.task import DecideTask

QuestionsFile = Annotated[
    str | None, typer.Option(help="The same questions for every row, as a JSON list.")
]


def register(app: typer.Typer) -> None:
    app.command()(with_flags(decide))


def decide(
    source: Input,
    output: Output,
    model: ModelOptions,
    task: DecideTask,
    job: JobOptions,
    questions_file: QuestionsFile = None,
) -> None:
    """Answer each row's typed questions about its state."""
    task = replace(task, questions=read_questions(questions_file, job.encoding))
    run_batch(source, output, model, task, job)
