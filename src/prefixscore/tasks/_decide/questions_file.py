"""The same questions for every row, from a file."""

from typing import Any

from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore.tasks._decide.questions import parse_json, parse_questions


def read_questions(path: str | None, encoding: str | None) -> list[Any] | None:
    """A JSON list of questions; or one question, or a request that has `questions`."""
    if path is None:
        return None
    try:
        questions = parse_json(read_text(path, encoding), "bad questions")
        if isinstance(questions, dict):
            questions = questions.get("questions", [questions])
        parse_questions(questions)
    except RowError as error:
        raise UsageError(f"{path}: {error}") from None
    return questions
