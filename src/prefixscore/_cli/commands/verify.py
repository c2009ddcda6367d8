from dataclasses import replace
from typing import Annotated

import typer

from prefixscore._batch.store.summary import aligned, method_lines
from prefixscore._cli.commands.score import CandidatesFile, completed
from prefixscore._cli.flags import with_flags
from prefixscore._cli.verification import first_rows, verify_model
from prefixscore._errors import RunError
from prefixscore._inputs.options import InputOptions
from prefixscore._model import ModelOptions
from prefixscore.tasks._score.task import ScoreTask


def register(app: typer.Typer) -> None:
    app.command()(with_flags(verify))


def verify(
    model: ModelOptions,
    task: ScoreTask,
    reading: InputOptions,
    source: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="Your rows, in place of built-in ones.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many of the first rows to use.")] = 8,
    candidates_file: CandidatesFile = None,
) -> None:
    """Compare this model's scores with one plain float32 forward for each candidate."""
    task = completed(task, candidates_file, reading.encoding)
    reading = replace(reading, limit=reading.limit or rows)
    found = verify_model(model, task, first_rows(source, task, reading) if source else None)
    skipped = f"; {found.skipped} bad rows left out" if found.skipped else ""
    lines = [
        *method_lines(found.method),
        ("Compared", f"{found.candidates} candidates in {found.rows} rows{skipped}"),
        (
            "Difference",
            f"largest {found.largest:.2g}, mean {found.mean:.2g} nats, in {found.dtype}",
        ),
        ("Choices", f"{found.changed} of {found.rows} changed"),
        ("Speed-up", f"{found.speed_up:.1f} times separate forwards"),
    ]
    if found.plain_drift is not None:
        lines.insert(-2, ("Plain drift", f"{found.plain_drift:.2g} nats at most, without sharing"))
    print(aligned(lines))
    if found.beyond:
        raise RunError(f"{found.beyond} candidates are beyond the tolerance for {found.dtype}")
    print(f"All are within the tolerance for {found.dtype}.")
