"""Answering questions with a head's readouts."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._model import Model
from prefixscore.tasks._decide.head_files import HeadFiles
from prefixscore.tasks._decide.questions import MULTI, Question
from prefixscore.tasks._decide.readout.spec import probabilities
from prefixscore.tasks._decide.readout.vectors import Vectors, read_fans, vectors_of
from prefixscore.tasks._decide.zero_shot import Found

if TYPE_CHECKING:
    from prefixscore.tasks._decide.readout.kernel import Kernel

_Key = tuple[str, str | None]


def loaded_kernels(model: Model, files: HeadFiles) -> dict[_Key, "Kernel"]:
    from safetensors.torch import load_file

    from prefixscore.tasks._decide.readout.kernel import Kernel

    def load() -> dict[_Key, Kernel]:
        with files.reading_weights():
            stored = load_file(files.weights)
            return {
                key: Kernel.of_tensors(readout, stored, str(number), model.device)
                for number, (key, readout) in enumerate(files.readouts.items())
            }

    return model.keep(files, load)


def readout_answers(
    model: Model, files: HeadFiles, rows: Sequence[tuple[Sequence[Question], Sequence[Fan]]]
) -> list[Found]:
    """For each part of each question of each row."""
    questions = [question for own, _ in rows for question in own]
    vectors: list[Vectors] = []
    for (own, _), flat in zip(rows, read_fans(model, (fans for _, fans in rows)), strict=True):
        vectors += vectors_of(iter(flat), own, files.readouts_for(own))
    alike = defaultdict[_Key, list[int]](list)
    for number, readout in enumerate(files.readouts_for(questions)):
        alike[readout.type, readout.question].append(number)

    found: dict[int, list[Found]] = {}
    for key, numbers in alike.items():
        kernel = loaded_kernels(model, files)[key]
        errors = _drift_of(model, files, key) if model.drift.token else 0.0
        for number, logits in zip(
            numbers, kernel.logits([vectors[n] for n in numbers]), strict=True
        ):
            question = questions[number]
            shares = probabilities(question.type, logits[kernel.readout.columns(question)]).tolist()
            parts = [[share, 1 - share] for share in shares] if question.type == MULTI else [shares]
            found[number] = [Found(part, errors) for part in parts]
    return [part for number in range(len(questions)) for part in found[number]]


def _drift_of(model: Model, files: HeadFiles, key: _Key) -> float:
    def measure() -> float:
        if model.drift.states is None:
            return model.drift.token
        rounded, exact = model.drift.states
        shares = np.linalg.norm(rounded - exact, axis=1) / np.linalg.norm(exact, axis=1)
        return loaded_kernels(model, files)[key].drift(float(np.median(shares)))

    return model.keep((files, key, "drift"), measure)
