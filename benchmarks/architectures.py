"""Score with a tiny random model of every architecture, and compare with its eager forward.

python -m benchmarks.architectures [KIND...]

One that runs as a forest is then scored again with its layers traced, as `--compile on` does it.
The graphs are run as they are, since generating their code would take hours.

The image column is for the families that take images, and `--images` runs it alone. Its reference
is the model's own processor and forward.
"""

import argparse
import logging
import os
import tempfile
import warnings
from collections import Counter, defaultdict
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np
import pyarrow as pa
import torch
import transformers

from benchmarks import tiny, tiny_vision
from prefixscore import Scorer, UsageError
from prefixscore._engine.hf.precision import float32_tolerance
from prefixscore._errors import first_line
from prefixscore.tasks import ScoreTask

WRONG, CRASHES, REFUSED, NOT_BUILT = "wrong", "crashes", "refused", "not built"
FOREST, COMPILED = "forest", "forest, compiled"
SHARED, UNSHARED = "shared", "unshared"
TRACING_ONLY = mock.patch(
    "prefixscore._engine.hf.compiled._compiling",
    partial(torch.compile, fullgraph=True, dynamic=False, backend="eager"),
)


def sample_rows() -> list[dict]:
    """Two long headers, questions of several lengths, and candidates with common starts."""
    draw = np.random.default_rng(0)

    def tokens(count: int) -> list[int]:
        return draw.integers(2, tiny.FIRST_SPECIAL_ID, count).tolist()

    first, second, word = [*tokens(9), 1, *tokens(35)], tokens(70), tokens(1)  # 1 is the padding
    labels = [tokens(1), [*word, *tokens(1)], [*word, *tokens(3)], tokens(2), tokens(40)]
    prompts = [first + tokens(20), first + tokens(20), first + tokens(7), second, tokens(2)]
    return [{"prompt": prompt, "candidates": labels} for prompt in prompts]


@torch.inference_mode()
def eager_totals(model, row: dict) -> list[float]:
    totals = []
    for candidate in row["candidates"]:
        ids = torch.tensor([row["prompt"] + candidate])
        log_probs = model(input_ids=ids, use_cache=False).logits[0, :-1].log_softmax(-1)
        totals.append(float(log_probs.gather(1, ids[0, 1:, None])[-len(candidate) :].sum()))
    return totals


def largest_error(scorer: Scorer, model, rows: list[dict], expected: np.ndarray) -> float:
    """In units of the tolerance: cold, from the cache, in a top-k search, and on special ids."""
    pairs = []
    for _ in range(2):
        scores = scorer(pa.Table.from_pylist(rows))["scores"].to_pylist()
        pairs.append(([[score["log_prob"] for score in row] for row in scores], expected))
    searched = scorer.score(**rows[0], top_k=1)
    pairs.append((searched[searched.best].log_prob, expected[0].max()))
    prompts = ([5, tiny.FIRST_SPECIAL_ID + number, 6] for number in range(12))
    for row in scorer([{"prompt": prompt, "candidates": [[7, 8]]} for prompt in prompts]):
        if not row["error"]:  # a placeholder for an image gets one
            pairs.append((row["scores"][0]["log_prob"], eager_totals(model, row)))
    return max((np.abs(np.subtract(a, b)) / float32_tolerance(b)).max() for a, b in pairs)


def outcome_of(kind: str, *, traced: bool = False) -> tuple[str, str]:
    """The rung that the architecture runs on or what went wrong, and the reason."""
    rows = sample_rows()
    with tempfile.TemporaryDirectory() as folder:
        try:
            model = tiny.tiny_model(kind)
            expected = np.array([eager_totals(model, row) for row in rows])
            tiny.save(model, folder)
        except Exception as error:  # most of these cannot run without an image
            return NOT_BUILT, first_line(error)
        try:
            scorer = Scorer(folder, task=ScoreTask())
            error = largest_error(scorer, model, rows, expected)
            if traced and scorer.info.kernel and error <= 1:
                with TRACING_ONLY:
                    scorer = Scorer(folder, task=ScoreTask(), compile="on")
                error = largest_error(scorer, model, rows, expected)
        except Exception as fault:
            return _failure(fault, folder, kind)
    if not error <= 1:
        return WRONG, f"{error:.3g} times the tolerance; {scorer.mode_reason}"
    rung, _, reason = scorer.mode_reason.partition(", ")
    if traced and rung == FOREST:
        if not scorer.info.compiled:
            return FOREST, scorer.info.fallback
        misses = scorer._model.engine.shared.compiled.misses
        return (FOREST, f"no graph fitted {misses} calls") if misses else (COMPILED, "")
    return rung, " ".join([reason, *scorer._model.notes])


def largest_image_error(scorer: Scorer, model, processor) -> float:
    """Cold and from the cache: unlike images with the same text, and two in either order."""
    a, b, c = tiny_vision.noise(0), tiny_vision.noise(1), tiny_vision.noise(2, 40, 90)
    asked = [([a], "What?"), ([a], "Where?"), ([b], "What?"), ([a, c], "So?"), ([c, a], "So?")]
    replies, rows, expected = ["a cat", "a dog"], [], []
    for images, text in asked:
        parts = [*[{"type": "image"}] * len(images), {"type": "text", "text": text}]
        chat = [{"role": "system", "content": "Look."}, {"role": "user", "content": parts}]
        own = (tiny_vision.own_log_probs(model, processor, chat, images, f" {r}") for r in replies)
        rows.append({"prompt": text, "pictures": images})
        expected.append([sum(log_probs[1:]) for log_probs in own])  # the space is the template's
    if np.abs(np.subtract(expected[0], expected[2])).max() < 5 * float32_tolerance(expected).max():
        raise NotImplementedError("its tiny model cannot tell two images apart")
    task, errors = ScoreTask(image_column="pictures", system="Look.", candidates=replies), []
    for _ in range(2):
        results = scorer(rows, task=task)
        if refusal := next(filter(None, (row["error"] for row in results)), None):
            raise UsageError(refusal)
        found = [[score["log_prob"] for score in row["scores"]] for row in results]
        errors.append(np.abs(np.subtract(found, expected)) / float32_tolerance(expected))
    return np.max(errors)


def image_outcome_of(kind: str) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            processor = tiny_vision.tiny_processor(kind)
            model = tiny_vision.tiny_vision_model(kind, processor)
            chat = [{"role": "user", "content": [{"type": "image"}] * 2}]
            two = [tiny_vision.noise(0), tiny_vision.noise(2, 40, 90)]
            tiny_vision.own_log_probs(model, processor, chat, two, " a")
            tiny_vision.save(model, processor, folder)
        except Exception as error:  # its processor needs torchvision, or does not fit when shrunk
            return NOT_BUILT, first_line(error)
        try:
            scorer = Scorer(folder, task=ScoreTask())
            error = largest_image_error(scorer, model, processor)
        except NotImplementedError as fault:
            return NOT_BUILT, str(fault)
        except Exception as fault:
            return _failure(fault, folder, kind)
    if not error <= 1:
        return WRONG, f"{error:.3g} times the tolerance; {scorer.mode_reason}"
    if scorer.stats.cached_tokens:
        return SHARED, f"{scorer.stats.encoded_images} images encoded"
    return UNSHARED, scorer.mode_reason.rpartition("run alone, ")[2]


def _failure(error: Exception, folder: str, kind: str) -> tuple[str, str]:
    is_refusal = isinstance(error, UsageError)
    return (REFUSED, str(error).replace(folder, kind)) if is_refusal else (CRASHES, repr(error))


def _quietly(kind: str, *, text: bool) -> list[tuple[str, str] | None]:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    transformers.logging.disable_progress_bar()
    torch.compiler.reset()
    return [
        outcome_of(kind, traced=True) if text else None,
        image_outcome_of(kind) if kind in tiny.IMAGE_TEXT else None,
    ]


def _summarise(column: str, found: dict[str, list[str]]) -> None:
    counts = Counter({outcome: len(names) for outcome, names in found.items()})
    built = counts.total() - counts[NOT_BUILT]
    version = transformers.__version__
    print(f"\n{column}, transformers {version}: {counts.total()} architectures, {built} built")
    for outcome, count in counts.most_common():
        print(f"| {outcome} | {count} | {'' if outcome == NOT_BUILT else f'{count / built:.0%}'} |")
    if forests := counts[FOREST] + counts[COMPILED]:
        print(f"{counts[COMPILED] / forests:.0%} of the {forests} forests compile.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", help="default: every causal and image-text one")
    parser.add_argument("--processes", type=int, default=min(os.cpu_count(), 8))
    parser.add_argument("--images", action="store_true", help="only the image column")
    arguments = parser.parse_args()
    kinds = arguments.kinds or sorted(
        {*tiny.IMAGE_TEXT, *(() if arguments.images else tiny.CAUSAL)}
    )
    columns = {"Text": defaultdict(list), "Images": defaultdict(list)}
    with get_context("fork").Pool(arguments.processes, maxtasksperchild=16) as pool:
        outcomes = pool.imap(partial(_quietly, text=not arguments.images), kinds)
        for kind, both in zip(kinds, outcomes, strict=True):
            cells = "".join(f"{own[0] if own else '-':<18}" for own in both)
            reasons = "; images: ".join(f"{own[1]:.200}" for own in both if own)
            print(f"{kind:<28} {cells}{reasons}", flush=True)
            for found, own in zip(columns.values(), both, strict=True):
                if own:
                    found[own[0]].append(kind)

    for column, found in columns.items():
        if found:
            _summarise(column, found)
    if failed := [kind for found in columns.values() for kind in found[WRONG] + found[CRASHES]]:
        raise SystemExit(f"Wrong or crashing: {', '.join(failed)}")


if __name__ == "__main__":
    main()
