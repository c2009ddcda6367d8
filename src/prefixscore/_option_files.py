"""Options that are given as files, to a command or to `run`."""

import json
import logging
import re
from collections.abc import Callable
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from prefixscore._errors import RowError, UsageError, reworded
from prefixscore._inputs.formats.text import read_text
from prefixscore._table.rows import parse_list
from prefixscore.tasks._audio.settings import AudioSettings
from prefixscore.tasks._decide.questions import parse_questions

_log = logging.getLogger(__name__)

_FIELD = re.compile(r"\s*\{[\w .\[\]-]+\}")


def read_option_files(
    owner: object, given: dict[str, Any], encoding: str | None, spelt: Callable[[str], str] = str
) -> None:
    """In place of `template_file` and its like, put the options that those files hold."""
    readers = {
        "candidates": read_candidates,
        "questions": _read_questions,
        "settings": _read_settings,
        "template": read_text,
    }
    for name, read in readers.items():
        if hasattr(owner, name) and (path := given.pop(f"{name}_file", None)) is not None:
            if given.get(name) is not None:
                raise UsageError(f"give either {spelt(name)} or {spelt(f'{name}_file')}, not both")
            given[name] = read(path, encoding)


def read_candidates(path: str, encoding: str | None) -> list[str]:
    text = read_text(path, encoding)
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # A space at a line's end cannot be seen, so it is never meant. A JSON list can hold one.
    candidates = [line.rstrip(" \t") for line in lines if line.strip()]
    try:
        candidates = parse_list(text)
    except RowError as error:
        # Lines such as "[PAD]" are candidates, but a list with a slip in it is not.
        if path.lower().endswith(".json") or re.match(r"\s*\[\s*[\"']", text):
            raise UsageError(f"{path} is not a valid JSON list") from error
        if field := next(filter(_FIELD.fullmatch, candidates), None):
            raise UsageError(
                f"{path} has the line {field!r}. To fill it from a column, use --candidate; to "
                "score it as it stands, write the file as a JSON list"
            ) from None
    if not candidates or not all(isinstance(candidate, str) for candidate in candidates):
        raise UsageError(f"{path} must hold candidates as text: one a line, or a JSON list")
    return candidates


def _read_questions(path: str, encoding: str | None) -> list[Any]:
    """A JSON list of questions; or one question, or a request that has `questions`."""
    questions = _read_json(path, encoding)
    if isinstance(questions, dict):
        questions = questions.get("questions", [questions])
    with reworded(f"{path}: ", RowError):
        parse_questions(questions)
    return questions


def _read_settings(path: str, encoding: str | None) -> dict[str, Any]:
    settings = _read_json(path, encoding)
    if not isinstance(settings, dict):
        raise UsageError(f'{path} must hold a JSON object, such as {{"drop_cond_ratio": 0.1}}')

    # Other keys are ignored, so a misspelt one would go unnoticed.
    known = [field.name for field in fields(AudioSettings)]
    unset = [name for name in known if name not in settings]
    for key in settings:
        if key not in known and (alike := get_close_matches(key.lower(), unset, 1, 0.85)):
            _log.warning("Ignoring %r in %s; did you mean %s?", key, path, alike[0])
    if settings and unset == known:
        _log.warning("%s has none of the settings; using the defaults.", path)
    return settings


def _read_json(path: str, encoding: str | None) -> Any:
    text = read_text(path, encoding)
    with reworded(f"{path} is not valid JSON: ", ValueError, RecursionError):
        return json.loads(text, strict=False)
