"""How many rows go into a part. Small parts lose little; large ones share more and cost less."""

from functools import partial
from typing import Any

from prefixscore._errors import RowError
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._inputs.spread import Spread, in_threads
from prefixscore._model import Model, ModelOptions
from prefixscore._table.run import prepared_rows
from prefixscore._table.task import Task

_FEWEST_ROWS, _MOST_BYTES = 32, 32 << 20
_MOST_ROWS_ON_A_CPU, _MOST_ROWS_ON_A_GPU, _PARTS_AIMED_AT = 4096, 65536, 64
_FLOPS_IN_A_PART = 1.2e15  # about four seconds of an H100
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 15, 1 << 21
_SAMPLES, _ROWS_IN_A_SAMPLE = 4, 64

PARTS_IN_A_GPU_ACTOR = 2
"""While the model computes one part, the other is tokenised or stored."""


def rows_per_part(
    inputs: Inputs,
    model: Model,
    task: Task[Any],
    *,
    gpu_actors: int,
    grouped: bool = False,
    spread: Spread = in_threads,
) -> int:
    row_bytes = max(scanned.shard.decoded_bytes // scanned.shard.rows for scanned in inputs.files)
    fitting = _MOST_BYTES // (row_bytes + 1) + 1
    parts = PARTS_IN_A_GPU_ACTOR * gpu_actors or _PARTS_AIMED_AT
    if grouped and not gpu_actors:
        parts //= 2  # each cut between parts splits a group, whose start is then computed twice
    even = min(max(-(-inputs.rows // parts), _FEWEST_ROWS), fitting)
    if not gpu_actors:
        return min(even, _MOST_ROWS_ON_A_CPU)
    tokens = min(max(_FLOPS_IN_A_PART / (2 * model.rough_weights), _FEWEST_TOKENS), _MOST_TOKENS)
    sample = partial(_tokens_per_row, inputs, task, min(_ROWS_IN_A_SAMPLE, fitting // 8 + 1))
    [each] = spread(sample, [model.pinned(model.options.dtype)], inputs.size)
    return max(1, min(even, int(tokens / each), _MOST_ROWS_ON_A_GPU))


def _tokens_per_row(inputs: Inputs, task: Task[Any], length: int, options: ModelOptions) -> float:
    """What a row costs once prefixes are shared, from runs of rows across the input."""
    model, reader, prepared = Model(options), RowReader(inputs), []
    for start in range(0, inputs.rows, max(length, -(-inputs.rows // _SAMPLES))):
        table = reader.read(range(start, min(start + length, inputs.rows)))
        rows = prepared_rows(task, model, table)
        prepared += [row for row in rows if not isinstance(row, RowError)]
    return task.cost(prepared) / len(prepared) if prepared else 1
