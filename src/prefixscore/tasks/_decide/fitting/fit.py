"""From encoded rows to a fitted head and its report."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa
import safetensors.torch

from prefixscore._labels.summary import question_metrics
from prefixscore.tasks._decide.fitting.encode import FEWEST_STATES, EncodeTask
from prefixscore.tasks._decide.fitting.examples import Example, read_examples
from prefixscore.tasks._decide.fitting.labelling import too_few_states
from prefixscore.tasks._decide.fitting.train import train
from prefixscore.tasks._decide.head_files import head_folder_files
from prefixscore.tasks._decide.judging import judge_answer, read_answer
from prefixscore.tasks._decide.questions import Answer
from prefixscore.tasks._decide.readout.spec import Readout
from prefixscore.tasks._decide.scope import scope_of


def fitted_files(
    parts: Iterable[pa.Table],
    task: EncodeTask,
    backbone: Mapping[str, Any],
    origin: Mapping[str, Any],
) -> dict[str, bytes]:
    """The files of a head's folder, from an encoding job's parts. `origin` opens its report."""
    found = read_examples(parts, task)
    usable = [key for key in task.readouts if found[key].states >= FEWEST_STATES]
    if not usable:
        raise too_few_states(max(own.states for own in found.values()))
    readouts, reports, tensors, whole = [], [], dict[str, Any](), Counter[str]()
    for number, key in enumerate(usable):
        examples = found[key].labelled
        kernel, answers = train(task.readouts[key], examples, found[key].named)
        readouts.append(kernel.readout)
        tensors |= kernel.tensors(str(number))
        whole.update(sums := _judged(examples, answers))
        unseen = _never_gold(kernel.readout, examples)
        reports.append({"metrics": question_metrics(sums), "labels_without_examples": unseen})
    report = {
        **origin,
        "states": len({example.state for key in usable for example in found[key].labelled}),
        "metrics": question_metrics(whole),
        "readouts": reports,
        "left_out": [
            text or f"other {kind}" for kind, text in task.readouts if (kind, text) not in usable
        ],
    }
    ranked = (e.question for key in usable if key[1] is None for e in found[key].labelled)
    kinds = {example.has_images for key in usable for example in found[key].labelled}
    if True in kinds:
        backbone = {**backbone, "images": True, "texts": False in kinds}
    weights = safetensors.torch.save(tensors)
    return head_folder_files(weights, readouts, backbone, scope_of(ranked, readouts), report)


def _judged(examples: Sequence[Example], answers: Sequence[Answer]) -> Counter[str]:
    sums: Counter[str] = Counter()
    for example, answer in zip(examples, answers, strict=True):
        question = example.question
        sums.update(judge_answer(question, *read_answer(question, answer), example.gold))
    return sums


def _never_gold(readout: Readout, examples: Sequence[Example]) -> list[str]:
    seen = {
        label
        for example in examples
        for label, weight in zip(example.question.descriptions, example.gold, strict=True)
        if weight
    }
    return [label for label in readout.labels if label not in seen]
