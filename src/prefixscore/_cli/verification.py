"""Comparing a model's scores, as the user would get them, with the plain float32 forward."""

import gc
import time
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Method
from prefixscore._errors import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore._model import ModelOptions
from prefixscore._scorer import ModelInfo, Scorer
from prefixscore.tasks._score.task import ScoreTask

_HEADER = "Say which team should handle each message: billing, delivery or accounts.\n\n"
_TEAMS = [" billing", " delivery", " delivery and returns", " accounts, as it is about a login"]
_MESSAGES = [
    "I was charged twice.",
    "Where is my parcel?",
    "I cannot sign in.",
    "Le colis est cassé.",
]


@dataclass(frozen=True)
class Verification:
    method: Method
    dtype: str
    rows: int
    skipped: int
    candidates: int
    largest: float
    mean: float
    changed: int
    beyond: int
    speed_up: float
    plain_drift: float | None
    """In half precision, how far the plain mode itself is from float32."""


def verify_model(
    options: ModelOptions, task: ScoreTask, table: pa.Table | None = None
) -> Verification:
    from prefixscore._engine.hf.precision import float32_tolerance, half_tolerance

    task, table = replace(task, top_k=None), _built_in_rows() if table is None else table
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
    difference = np.abs(_log_probs(tested, counts) - reference)
    drift, allowed = None, float32_tolerance(reference)
    if dtype != "float32":
        drift = float(np.abs(_log_probs(plain, counts) - reference).max())
        allowed = half_tolerance(drift, tokens)
    choices = zip(tested["best"].to_pylist(), exact["best"].to_pylist(), strict=True)
    return Verification(
        method=info,
        dtype=dtype,
        rows=len(exact),
        skipped=len(table) - len(exact),
        candidates=len(reference),
        largest=float(difference.max()),
        mean=float(difference.mean()),
        changed=sum(ours != theirs for ours, theirs in choices),
        beyond=int((~(difference <= allowed)).sum()),
        speed_up=plain_seconds / seconds,
        plain_drift=drift,
    )


def first_rows(source: str, task: ScoreTask, options: InputOptions) -> pa.Table:
    inputs = scan_inputs(parse_location(source), task, options=options)
    return RowReader(inputs).read(range(inputs.rows))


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
