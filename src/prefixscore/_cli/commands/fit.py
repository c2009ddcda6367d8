from dataclasses import replace
from typing import Annotated, Any

import typer

from prefixscore._batch.options import JobOptions
from prefixscore._batch.store.output import OutputFolder
from prefixscore._batch.store.summary import aligned
from prefixscore._cli.batch import Input, run_batch
from prefixscore._cli.commands.decide import QuestionsFile
from prefixscore._cli.flags import with_flags
from prefixscore._errors import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.scan import scan_inputs
from prefixscore._labels.metrics import Quality
from prefixscore._model import ModelOptions
from prefixscore.tasks._decide.fitting.encode import EncodeTask
from prefixscore.tasks._decide.fitting.labelling import settle_gold
from prefixscore.tasks._decide.head_files import DESCRIPTION, WEIGHTS
from prefixscore.tasks._decide.questions_file import read_questions

_VECTORS = "vectors"


def register(app: typer.Typer) -> None:
    app.command()(with_flags(fit))


def fit(
    source: Input,
    head_dir: Annotated[str, typer.Argument(metavar="HEAD_DIR", help="A folder for the head.")],
    model: ModelOptions,
    task: EncodeTask,
    job: JobOptions,
    questions_file: QuestionsFile = None,
    vectors: Annotated[
        str | None,
        typer.Option(help="A folder or URL for the encoded rows. Default: HEAD_DIR/vectors."),
    ] = None,
) -> None:
    """Train a head for `decide --head` on questions that have `gold`. The model stays frozen."""
    folder = OutputFolder(parse_location(head_dir))
    vectors = vectors or str(folder.location / _VECTORS)
    stored = OutputFolder(parse_location(vectors))
    _check_free(folder, stored, overwrite=job.overwrite)
    task = replace(task, questions=read_questions(questions_file, job.encoding))
    if job.preview:
        return run_batch(source, vectors, model, task, job)
    inputs = scan_inputs(parse_location(source), task, stored.location, options=job)
    labelling = settle_gold(inputs.tables(), task)
    run_batch(source, vectors, model, task, job)

    from prefixscore._cli.fitting import fit_head  # imports torch

    print()
    description = fit_head(stored, folder, labelling, refit=job.overwrite)
    print(aligned([*_report_lines(description), ("Head", head_dir)]))


def _check_free(folder: OutputFolder, vectors: OutputFolder, *, overwrite: bool) -> None:
    where = folder.location
    if not where.is_local or where.info().is_file:
        raise UsageError(f"HEAD_DIR must be a local folder, and {where} is not")
    if where == vectors.location:
        raise UsageError("--vectors needs a folder of its own, not HEAD_DIR")
    ours = {DESCRIPTION, WEIGHTS, _VECTORS, vectors.location.path.removeprefix(f"{where.path}/")}
    names = {name for name in folder.names() if not name.startswith((".", "_"))}
    if overwrite and not {"config.json", "adapter_config.json"} & names:
        return  # but never into a model's folder, whose identity the new files would change
    if others := sorted(names - ours):
        raise UsageError(f"{where} holds {others[0]}; choose a new or empty folder for the head")
    if DESCRIPTION in names and vectors.read_manifest() is None:
        raise UsageError(f"{where} already holds a head; pass --overwrite to replace it")


def _report_lines(description: dict[str, Any]) -> list[tuple[str, str]]:
    report = description["report"]
    states = ", ".join(f"{count:,} {split}" for split, count in report["states"].items())
    temperatures = ", ".join(f"{kind} {t:.2f}" for kind, t in description["temperatures"].items())
    head = Quality(**report["head"])
    rows = [(f"On {head.questions:,} held-out questions", "head"), *head.lines()]
    if report["zero_shot"]:
        beside = ["zero-shot", *(text for _, text in Quality(**report["zero_shot"]).lines())]
        width = max(len(text) for _, text in rows) + 3
        rows = [(label, f"{a:<{width}}{b}") for (label, a), b in zip(rows, beside, strict=True)]
    return [("States", states), ("Gold", report["gold"]), ("Temperatures", temperatures), *rows]
