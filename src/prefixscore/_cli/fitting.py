"""From a finished encoding job to a head's folder. The fitting itself is in tasks/_decide."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa

from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder
from prefixscore._errors import RunError
from prefixscore.tasks._decide.fitting.fit import fitted_files
from prefixscore.tasks._decide.fitting.labelling import Labelling
from prefixscore.tasks._decide.head_files import DESCRIPTION, read_head_folder

_BACKBONE = ("model", "revision", "adapter", "adapter_revision", "dtype")


def fit_head(
    vectors: OutputFolder, folder: OutputFolder, labelling: Labelling, *, refit: bool
) -> dict[str, Any]:
    """Fit a head and save it, unless `folder` has the head of these vectors. Gives `head.json`."""
    manifest = vectors.read_manifest()
    if manifest is None:
        raise RunError(f"the vectors in {vectors.location} are gone")
    origin = {"job": manifest.job_id, "gold": labelling.note}
    with folder.locked():
        if refit or not _holds_head_of(folder, origin):
            backbone = {name: getattr(manifest, name) for name in _BACKBONE}
            files = fitted_files(_parts(vectors, manifest), labelling.task, backbone, origin)
            folder.remove([DESCRIPTION])  # so that a crash leaves no head that is half new
            for name, content in files.items():
                folder.write(name, content)
        return _description(folder)


def _description(folder: OutputFolder) -> Any:
    return json.loads(Path(folder.location.path, DESCRIPTION).read_bytes())


def _holds_head_of(folder: OutputFolder, origin: dict[str, str]) -> bool:
    try:
        read_head_folder(folder.location.path).check_weights()
        report = _description(folder)["report"]
        return all(report[key] == origin[key] for key in origin)
    except (OSError, ValueError, KeyError, TypeError):  # a damaged head is fitted again
        return False


def _parts(vectors: OutputFolder, manifest: Manifest) -> Iterator[pa.Table]:
    for part in range(manifest.parts):
        if (table := vectors.read_part(manifest, part)) is None:
            raise RunError(f"part {part} in {vectors.location} is gone; run the command again")
        yield table
