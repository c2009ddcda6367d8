"""From encoded rows to a fitted head and its report."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import safetensors.torch

from prefixscore._labels.metrics import judge
from prefixscore._labels.summary import question_metrics
from prefixscore.tasks._decide.fitting.encode import EncodeTask
from prefixscore.tasks._decide.fitting.examples import Example, read_examples, split_by_state
from prefixscore.tasks._decide.fitting.train import fit_temperatures, train_head
from prefixscore.tasks._decide.head_files import head_folder_files
from prefixscore.tasks._decide.scope import scope_of


def fitted_files(
    parts: Iterable[pa.Table],
    task: EncodeTask,
    backbone: Mapping[str, Any],
    origin: Mapping[str, Any],
) -> dict[str, bytes]:
    """The files of a head's folder, from an encoding job's parts. `origin` opens its report."""
    examples = read_examples(parts, task)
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
        **origin,
        "states": {name: len({e.draw for e in split}) for name, split in vars(splits).items()},
        "head": _quality(fitted, held_out),
        "zero_shot": _quality(zero_shot, held_out) if len(zero_shot) == len(held_out) else None,
    }
    weights = safetensors.torch.save(head.state_dict())
    scope = scope_of(example.question for example in examples)
    return head_folder_files(weights, temperatures, backbone, scope, report)


def _quality(predicted: Iterable[list[float]], examples: Sequence[Example]) -> dict[str, Any]:
    sums: Counter[str] = Counter()
    for distribution, example in zip(predicted, examples, strict=True):
        asked = example.question.text, example.question.descriptions
        sums.update(judge(*asked, distribution, example.gold.tolist()))
    return question_metrics(sums)
