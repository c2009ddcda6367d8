import logging
import re
from dataclasses import replace
from typing import Annotated

import typer

from prefixscore._batch.job import JobOptions
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._model import ModelOptions
from prefixscore._table.rows import parse_list
from prefixscore._text.template import expand_escapes
from prefixscore.tasks._score.task import ScoreTask

_log = logging.getLogger(__name__)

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
    run_batch(source, output, model, completed(task, candidates_file), job)


def completed(task: ScoreTask, candidates_file: str | None) -> ScoreTask:
    """`task` with what only the command line has: a file of candidates, and escapes in affixes."""
    return replace(
        task,
        candidates=_read_candidates(candidates_file) if candidates_file else None,
        candidate_prefix=expand_escapes(task.candidate_prefix),
        candidate_suffix=expand_escapes(task.candidate_suffix),
    )


def _read_candidates(path: str) -> list[str]:
    text = read_text(path)
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    candidates = [line for line in lines if line.strip()]
    try:
        candidates = parse_list(text)
    except RowError as error:
        # Lines such as "[PAD]" are candidates, but a list with a slip in it is not.
        if path.lower().endswith(".json") or re.match(r"\s*\[\s*[\"']", text):
            raise UsageError(f"{path} is not a valid JSON list") from error
    if not candidates or not all(isinstance(candidate, str) for candidate in candidates):
        raise UsageError(f"{path} must hold candidates as text: one a line, or a JSON list")
    if padded := [candidate for candidate in candidates if candidate != candidate.rstrip(" ")]:
        _log.warning("In %s, %r ends in a space, which is scored too.", path, padded[0])
    return candidates
