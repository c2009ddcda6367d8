from dataclasses import replace
from typing import Annotated, Any

import typer

from prefixscore._batch.job import JobOptions
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._model import ModelOptions
from prefixscore.tasks._decide.questions import parse_json, parse_questions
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
    run_batch(source, output, model, replace(task, questions=read_questions(questions_file)), job)


def read_questions(path: str | None) -> list[Any] | None:
    """A JSON list of questions; or one question, or a request that has `questions`."""
    if path is None:
        return None
    try:
        questions = parse_json(read_text(path), "bad questions")
        if isinstance(questions, dict):
            questions = questions.get("questions", [questions])
        parse_questions(questions)
    except RowError as error:
        raise UsageError(f"{path}: {error}") from None
    return questions
