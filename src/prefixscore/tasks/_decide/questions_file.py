"""The same questions for every row, from a file."""

from typing import Any

from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_json
from prefixscore.tasks._decide.questions import parse_questions


def read_questions(path: str, encoding: str | None) -> list[Any]:
    """A JSON list of questions; or one question, or a request that has `questions`."""
    questions = read_json(path, encoding)
    if isinstance(questions, dict):
        questions = questions.get("questions", [questions])
    try:
        parse_questions(questions)
    except RowError as error:
        raise UsageError(f"{path}: {error}") from None
    return questions
