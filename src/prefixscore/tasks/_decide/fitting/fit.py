"""From a finished encoding job to a saved head and its report."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pyarrow as pa
import safetensors.torch

from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import OutputFolder
from prefixscore._errors import RunError
from prefixscore.tasks._decide.fitting.examples import Example, read_examples, split_by_state
from prefixscore.tasks._decide.fitting.train import fit_temperatures, train_head
from prefixscore.tasks._decide.head_files import DESCRIPTION, WEIGHTS, head_folder_files
from prefixscore.tasks._decide.quality import Quality, judge


def fit_head(vectors: OutputFolder, folder: OutputFolder, *, refit: bool) -> dict[str, Any]:
    """Fit a head and save it, unless `folder` has the head of these vectors. Gives `head.json`."""
    manifest = vectors.read_manifest()
    if manifest is None:
        raise RunError(f"the vectors in {vectors.location} are gone")
    with folder.locked():
        if refit or not _holds_head_of(folder, manifest):
            files = _fitted_files(vectors, manifest)
            folder.remove([DESCRIPTION])  # so that a crash leaves no head that is half new
            for name, content in files.items():
                folder.write(name, content)
        return _description(folder)


def _description(folder: OutputFolder) -> Any:
    return json.loads(Path(folder.location.path, DESCRIPTION).read_bytes())


def _holds_head_of(folder: OutputFolder, manifest: Manifest) -> bool:
    try:
        return (
            WEIGHTS in folder.names() and _description(folder)["report"]["job"] == manifest.job_id
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _fitted_files(vectors: OutputFolder, manifest: Manifest) -> dict[str, bytes]:
    examples = read_examples(_parts(vectors, manifest), manifest.settings["column_prefix"])
    splits = split_by_state(examples)
    head = train_head(splits.training, splits.stopping)
    temperatures = fit_temperatures(head, splits.calibration)

    held_out = splits.report
    logits = head.infer([example.vectors for example in held_out])
    fitted = [
        (row / temperatures[example.type]).softmax(0).tolist()
        for row, example in zip(logits, held_out, strict=True)
    ]
    zero_shot = [example.zero_shot for example in held_out if example.zero_shot]
    report = {
        "job": manifest.job_id,
        "states": {name: len({e.draw for e in split}) for name, split in vars(splits).items()},
        "head": _quality(fitted, held_out),
        "zero_shot": _quality(zero_shot, held_out) if len(zero_shot) == len(held_out) else None,
    }
    identity = ("model", "revision", "adapter", "adapter_revision", "dtype")
    backbone = {name: getattr(manifest, name) for name in identity}
    weights = safetensors.torch.save(head.state_dict())
    return head_folder_files(weights, temperatures, backbone, report)


def _parts(vectors: OutputFolder, manifest: Manifest) -> Iterator[pa.Table]:
    for part in range(manifest.parts):
        if (table := vectors.read_part(manifest, part)) is None:
            raise RunError(f"part {part} in {vectors.location} is gone; run the command again")
        yield table


def _quality(predicted: Iterable[list[float]], examples: Sequence[Example]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    for distribution, example in zip(predicted, examples, strict=True):
        sums.update(judge(distribution, example.gold.tolist()))
    return asdict(Quality.of(sums))
