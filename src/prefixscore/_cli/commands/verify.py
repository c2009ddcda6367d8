"""Comparing a model's scores, as the user would get them, with the plain float32 forward."""

import gc
import time
from dataclasses import asdict, replace
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import typer

from prefixscore._batch.store.summary import aligned, method_lines
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.examples import with_examples
from prefixscore._inputs.images import with_folders
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import scan_inputs
from prefixscore._model import ModelOptions
from prefixscore._scorer import ModelInfo, Scorer
from prefixscore.tasks import ScoreTask

_HEADER = "Say which team should handle each message: billing, delivery or accounts.\n\n"
_TEAMS = [" billing", " delivery", " delivery and returns", " accounts, as it is about a login"]
_MESSAGES = [
    "I was charged twice.",
    "Where is my parcel?",
    "I cannot sign in.",
    "Le colis est cassé.",
]


def verify(
    model: ModelOptions,
    task: ScoreTask,
    reading: InputOptions,
    source: Annotated[
        str | None, typer.Argument(metavar="[INPUT]", help="Your rows, in place of built-in ones.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many of the first rows to use.")] = 8,
) -> None:
    """Compare this model's scores with one plain float32 forward for each candidate."""
    table = _built_in_rows()
    if source:
        task = with_examples(task, reading)
        reading = reading if reading.sample else replace(reading, limit=reading.limit or rows)
        inputs = scan_inputs(parse_location(source), task, options=reading)
        task = with_folders(task, inputs)
        table = pa.concat_tables(inputs.tables())
    task = task.for_columns(table.column_names)
    _compare(model, replace(task, top_k=None), table)


def _compare(options: ModelOptions, task: ScoreTask, table: pa.Table) -> None:
    """Prints the figures. Raises if any score is beyond the tolerance."""
    from prefixscore._engine.hf.precision import float32_tolerance, half_tolerance

    tested, seconds, info = _timed(task, options, table)
    dtype: Any = info.dtype
    unshared = replace(options, dtype=dtype, sharing="off", max_batch_tokens=1)
    plain, plain_seconds, _ = _timed(task, unshared, table)
    exact = plain
    if dtype != "float32":
        exact, _, _ = _timed(task, replace(unshared, dtype="float32"), table)

    good = exact["error"].is_null()
    if not any(good.to_pylist()):
        raise UsageError(f"none of the rows can be scored; the first has: {exact['error'][0]}")
    tested, plain, exact = (result.filter(good) for result in (tested, plain, exact))
    counts = [[score["num_tokens"] for score in row] for row in exact["scores"].to_pylist()]
    reference, tokens = _log_probs(exact, counts), np.array([n for row in counts for n in row if n])
    gap, allowed = np.abs(_log_probs(tested, counts) - reference), float32_tolerance(reference)
    choices = zip(tested["best"].to_pylist(), exact["best"].to_pylist(), strict=True)

    skipped = f"; {len(table) - len(exact)} bad rows left out" if len(exact) < len(table) else ""
    lines = [
        *method_lines(info),
        ("Compared", f"{len(reference)} candidates in {len(exact)} rows{skipped}"),
        ("Difference", f"largest {gap.max():.2g}, mean {gap.mean():.2g} nats, in {dtype}"),
        ("Choices", f"{sum(ours != theirs for ours, theirs in choices)} of {len(exact)} changed"),
        ("Speed-up", f"{plain_seconds / seconds:.1f} times separate forwards"),
    ]
    if dtype != "float32":  # the plain mode is itself some way from float32
        drift = float(np.abs(_log_probs(plain, counts) - reference).max())
        allowed = half_tolerance(drift, tokens)
        lines.insert(-2, ("Plain drift", f"{drift:.2g} nats at most, without sharing"))
    print(aligned(lines))
    if beyond := (~(gap <= allowed)).sum():  # NaN is beyond it too
        raise RunError(f"{beyond} candidates are beyond the tolerance for {dtype}")
    print(f"All are within the tolerance for {dtype}.")


def _built_in_rows() -> pa.Table:
    prompts = [f"{_HEADER}Message: {message}\nTeam:" for message in _MESSAGES]
    return pa.table({"prompt": [*prompts, "Next up:"], "candidates": [_TEAMS] * (len(prompts) + 1)})


def _timed(
    task: ScoreTask, options: ModelOptions, table: pa.Table
) -> tuple[pa.Table, float, ModelInfo]:
    gc.collect()  # the model before this one may not fit beside it
    scorer = Scorer(task=task, **asdict(options))
    started, names = time.perf_counter(), ["scores", "best", "error"]
    result = scorer(table).select([task.column_prefix + name for name in names])
    return result.rename_columns(names), time.perf_counter() - started, scorer.info


def _log_probs(result: pa.Table, counts: list[list[int]]) -> np.ndarray:
    """One value for each candidate that has tokens; NaN where its row failed."""
    return np.array(
        [
            scores[index]["log_prob"] if scores else np.nan
            for scores, row in zip(result["scores"].to_pylist(), counts, strict=True)
            for index, count in enumerate(row)
            if count
        ]
    )
