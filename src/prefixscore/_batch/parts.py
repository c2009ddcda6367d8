"""How much work a job is, and so how many rows go into a part.

Small parts lose little; large ones share more and cost less.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from prefixscore._engine.trie.fans import TOKENS_THAT_REPAY_COMPILING
from prefixscore._errors import RowError
from prefixscore._inputs.scan import Inputs, RowReader
from prefixscore._inputs.spread import Spread, in_threads
from prefixscore._model import Model, ModelOptions
from prefixscore._table.run import prepared_rows
from prefixscore._table.task import Task

_FEWEST_ROWS, _MOST_BYTES = 32, 32 << 20
_FEWEST_WITH_IMAGES = 8  # one can take as long as a thousand short rows
_MOST_ROWS_ON_A_CPU, _MOST_ROWS_ON_A_GPU, _PARTS_AIMED_AT = 4096, 65536, 64
_FLOPS_IN_A_PART = 1.2e15  # about four seconds of an H100
_FEWEST_TOKENS, _MOST_TOKENS = 1 << 15, 1 << 21
_SAMPLES, _ROWS_IN_A_SAMPLE, _ROWS_WITH_IMAGES = 4, 64, 4

PARTS_IN_A_GPU_ACTOR = 2
"""While the model computes one part, the other is tokenised or stored."""


@dataclass(frozen=True)
class Workload:
    inputs: Inputs
    model: Model
    task: Task[Any]
    spread: Spread = in_threads

    def rows_per_part(self, *, gpu_actors: int, grouped: bool = False) -> int:
        parts = PARTS_IN_A_GPU_ACTOR * gpu_actors or _PARTS_AIMED_AT
        if grouped and not gpu_actors:
            parts //= 2  # each cut between parts splits a group, whose start is then computed twice
        fewest = _FEWEST_WITH_IMAGES if getattr(self.task, "image_column", None) else _FEWEST_ROWS
        even = min(max(-(-self.inputs.rows // parts), fewest), self._rows_that_fit)
        if not gpu_actors:
            return min(even, _MOST_ROWS_ON_A_CPU)
        tokens = _FLOPS_IN_A_PART / (2 * self.model.checkpoint.rough_weights)
        tokens = min(max(tokens, _FEWEST_TOKENS), _MOST_TOKENS)
        return max(1, min(even, int(tokens / self._tokens_per_row), _MOST_ROWS_ON_A_GPU))

    def repays_compiling(self, rows: int, *, gpu_actors: int) -> bool:
        return rows * self._tokens_per_row >= gpu_actors * TOKENS_THAT_REPAY_COMPILING

    @property
    def _rows_that_fit(self) -> int:
        shards = [scanned.shard for scanned in self.inputs.files]
        return _MOST_BYTES // (max(shard.decoded_bytes // shard.rows for shard in shards) + 1) + 1

    @cached_property
    def _tokens_per_row(self) -> float:
        length = min(_ROWS_IN_A_SAMPLE, self._rows_that_fit // 8 + 1)
        sample = partial(_tokens_per_row, self.inputs, self.task, length)
        options = self.model.pinned(self.model.options.dtype)
        return self.spread(sample, [options], self.inputs.size)[0]


def _tokens_per_row(inputs: Inputs, task: Task[Any], length: int, options: ModelOptions) -> float:
    """What a row costs once prefixes are shared, from runs of rows across the input."""
    model, reader, prepared = Model(options), RowReader(inputs), []
    for start in range(0, inputs.rows, max(length, -(-inputs.rows // _SAMPLES))):
        table = reader.read(range(start, min(start + length, inputs.rows)))
        rows = prepared_rows(task, model, table)
        for count, row in enumerate((row for row in rows if not isinstance(row, RowError)), 1):
            prepared.append(row)
            if model.has_met_images and count >= _ROWS_WITH_IMAGES:  # each holds its pixels
                break
    return task.cost(prepared) / len(prepared) if prepared else 1
