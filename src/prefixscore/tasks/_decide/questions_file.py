"""The same questions for every row, from a file."""

import json
from typing import Any

from prefixscore._errors import RowError, UsageError, first_line
from prefixscore._inputs.formats.text import read_text
from prefixscore.tasks._decide.questions import parse_questions


def read_questions(path: str | None, encoding: str | None) -> list[Any] | None:
    """A JSON list of questions; or one question, or a request that has `questions`."""
    if path is None:
        return None
    text = read_text(path, encoding)
    try:
        questions = json.loads(text, strict=False)
        if isinstance(questions, dict):
            questions = questions.get("questions", [questions])
        parse_questions(questions)
    except RowError as error:
        raise UsageError(f"{path}: {error}") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {first_line(error)}") from None
    return questions
