"""Where the stages run."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import pyarrow as pa

from prefixscore._batch.parts import PARTS_IN_A_GPU_ACTOR
from prefixscore._batch.sorting import Sort, sort_in_process
from prefixscore._batch.stages import PartReader, PartScorer, Plan
from prefixscore._inputs.spread import Item, Result, in_threads
from prefixscore._model import Model

_LITTLE = 4 << 20  # bytes that are read sooner than a cluster starts


class Executor(Protocol):
    @property
    def gpu_actors(self) -> int:
        """How many actors start with a GPU, even if they only rehearse."""

    @property
    def computes_on_gpu(self) -> bool: ...

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]: ...

    def sort(self, sort: Sort) -> Iterator[pa.Table]:
        """Sort and store the rows, and yield each run's receipt, in any order."""

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        """Read, score and write the parts, and yield each one's receipt, in any order."""


@dataclass
class Workers:
    """A job's executor, which starts when it is first needed. It is also the job's `Spread`."""

    start: Callable[[], Executor]

    @cached_property
    def executor(self) -> Executor:
        return self.start()

    def __call__(
        self, work: Callable[[Item], Result], items: Sequence[Item], size: int
    ) -> list[Result]:
        return self.executor.map(work, items) if size > _LITTLE else in_threads(work, items)


@dataclass(frozen=True)
class InProcess:
    """The same stages as on Ray, with this process as the one actor."""

    model: Model
    rehearses: bool = False

    @property
    def gpu_actors(self) -> int:
        return int(self.computes_on_gpu or self.rehearses)

    @property
    def computes_on_gpu(self) -> bool:
        return self.model.device.type == "cuda"

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        return in_threads(work, items)

    def sort(self, sort: Sort) -> Iterator[pa.Table]:
        return sort_in_process(sort)

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        read = PartReader(plan.inputs, plan.manifest)
        at_once = PARTS_IN_A_GPU_ACTOR if self.gpu_actors else 1
        score = PartScorer(
            plan.model,
            plan.task,
            plan.output,
            plan.manifest,
            parts_at_once=at_once,
            settle_dtype=plan.output.settle_dtype,
        )
        parcels = (read(pa.table({"part": [part]})) for part in parts)
        if at_once == 1:  # in this thread, where Ctrl-C can stop a slow part
            yield from map(score, parcels)
            return
        started: deque[Future[pa.Table]] = deque()
        with ThreadPoolExecutor(at_once) as pool:
            for parcel in parcels:
                if len(started) == at_once:
                    yield started.popleft().result()
                started.append(pool.submit(score, parcel))
            yield from (future.result() for future in started)
