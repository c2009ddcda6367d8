"""`fit`: a batch job encodes the rows, and a head is then fitted on its output."""

from collections.abc import Iterator
from typing import Annotated, Any

import pyarrow as pa
import typer

from prefixscore._batch.options import JobOptions
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder
from prefixscore._batch.store.summary import aligned
from prefixscore._cli.batch import Input, run_batch
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.images import with_folders
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.scan import scan_inputs
from prefixscore._model import ModelOptions
from prefixscore.tasks._decide.fitting.encode import EncodeTask
from prefixscore.tasks._decide.fitting.labelling import settle
from prefixscore.tasks._decide.fitting.lines import report_lines
from prefixscore.tasks._decide.head_files import DESCRIPTION, WEIGHTS, read_head_folder

_VECTORS = "vectors"
_BACKBONE = ("model", "revision", "adapter", "adapter_revision", "dtype")


def fit(
    source: Input,
    head_dir: Annotated[str, typer.Argument(metavar="HEAD_DIR", help="A folder for the head.")],
    model: ModelOptions,
    task: EncodeTask,
    job: JobOptions,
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
    inputs = scan_inputs(parse_location(source), task, stored.location, options=job)
    settled, gold = settle(inputs.tables(), with_folders(task, inputs))
    run_batch(source, vectors, model, settled, job)
    if job.preview:
        return
    print()
    description = _fit_head(stored, folder, settled, gold, refit=job.overwrite)
    print(aligned([*report_lines(description), ("Head", head_dir)]))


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


def _fit_head(
    vectors: OutputFolder, folder: OutputFolder, task: EncodeTask, gold: str, *, refit: bool
) -> dict[str, Any]:
    """Fit a head and save it, unless `folder` has the head of these vectors. Gives `head.json`."""
    from prefixscore.tasks._decide.fitting.fit import fitted_files  # imports torch

    manifest = vectors.read_manifest()
    if manifest is None:
        raise RunError(f"the vectors in {vectors.location} are gone")
    origin = {"job": manifest.job_id, "gold": gold}
    with folder.locked():
        if refit or not _holds_head_of(folder, origin):
            backbone = {name: getattr(manifest, name) for name in _BACKBONE}
            if options := manifest.settings.get("processor_options"):
                backbone["processor_options"] = options
            files = fitted_files(_parts(vectors, manifest), task, backbone, origin)
            folder.remove([DESCRIPTION])  # so that a crash leaves no head that is half new
            for name, content in files.items():
                folder.write(name, content)
        return folder.read_json(DESCRIPTION) or {}


def _holds_head_of(folder: OutputFolder, origin: dict[str, str]) -> bool:
    try:
        read_head_folder(folder.location.path).check_weights()
        report = (folder.read_json(DESCRIPTION) or {})["report"]
        return all(report[key] == origin[key] for key in origin)
    except (OSError, ValueError, KeyError, TypeError):  # a damaged head is fitted again
        return False


def _parts(vectors: OutputFolder, manifest: Manifest) -> Iterator[pa.Table]:
    for part in range(manifest.parts):
        if (table := vectors.read_part(manifest, part)) is None:
            raise RunError(f"part {part} in {vectors.location} is gone; run the command again")
        yield table
