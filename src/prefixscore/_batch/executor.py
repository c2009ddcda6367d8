"""Where the stages run."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from prefixscore._batch.stages import PartReader, PartScorer, Plan, write_part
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
        read, score = PartReader(plan.inputs, plan.manifest), PartScorer(plan.model, plan.task)
        for part in parts:
            scored = score(read(pa.table({"part": [part]})))
            yield write_part(scored, plan.output, plan.manifest.job_id, plan.manifest.parts)
