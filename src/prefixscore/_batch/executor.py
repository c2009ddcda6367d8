"""Where the stages run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from prefixscore._batch.stages import PartReader, PartScorer, Plan
from prefixscore._model import Model


class Executor(Protocol):
    def uses_gpu(self) -> bool: ...

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        """Read, score and write the parts, and yield each one's receipt, in any order."""


@dataclass(frozen=True)
class InProcess:
    """The same stages as on Ray, one part after another."""

    model: Model

    def uses_gpu(self) -> bool:
        return self.model.device.type == "cuda"

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        read = PartReader(plan.inputs, plan.manifest)
        score = PartScorer(plan.model, plan.task, plan.output, plan.manifest)
        for part in parts:
            yield score(read(pa.table({"part": [part]})))
