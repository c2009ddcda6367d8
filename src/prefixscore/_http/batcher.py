"""Gathers the rows that wait for a model into batches, and runs them off the event loop."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import astuple, dataclass, field
from typing import Any

from prefixscore._engine.trie.fans import Fan, Stats, joint_cost
from prefixscore._http.scorer import ServedScorer
from prefixscore._table.results import as_rows
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)
_PASSES_PER_BATCH = 2  # more would share little more, and make everyone wait for the slowest


@dataclass(eq=False)
class Job:
    """One prepared row. Jobs with equal tasks can share a forest."""

    task: Task[Any]
    request: Any
    fans: Sequence[Fan]
    cost: int = field(init=False)
    """About how many tokens it would compute by itself."""

    def __post_init__(self) -> None:
        self.cost = joint_cost(self.fans)

    @property
    def path_tokens(self) -> int:
        return sum(fan.path_tokens for fan in self.fans)


@dataclass(frozen=True)
class Outcome:
    value: Any
    """The answer, or the exception that took its place."""
    tokens: Stats
    """The job's own path tokens, and its share by cost of what its batch computed and reused."""


class Batcher:
    """Never waits for company: a batch is what arrived while the last one ran."""

    def __init__(
        self, scorer: ServedScorer, thread: Executor, report: Callable[[int, Stats], None]
    ) -> None:
        self.scorer, self._thread, self._report = scorer, thread, report
        self._budget = scorer.info.batch_tokens * _PASSES_PER_BATCH
        self._waiting: dict[Job, asyncio.Future[Outcome]] = {}
        self._worker: asyncio.Task[None] | None = None

    async def submit(self, jobs: Sequence[Job]) -> list[Outcome]:
        """Cancelling this drops whichever of the jobs have not started."""
        futures = {job: asyncio.get_running_loop().create_future() for job in jobs}
        self._waiting |= futures
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        try:
            return await asyncio.gather(*futures.values())
        finally:
            for job in jobs:
                self._waiting.pop(job, None)

    async def _work(self) -> None:
        while self._waiting:
            batch = {job: self._waiting.pop(job) for job in self._next_batch()}
            outcomes = await asyncio.wrap_future(self._thread.submit(self._run, list(batch)))
            for future, outcome in zip(batch.values(), outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)

    def _next_batch(self) -> list[Job]:
        """The oldest job whatever it costs, and the next ones of its kind while they fit."""
        oldest, *others = self._waiting
        batch, cost = [oldest], oldest.cost
        for job in others:
            if job.task == oldest.task:
                first, beside = job.fans[0], (taken.fans[0] for taken in batch[-16:])
                cost += job.cost - first.cost() + max(first.cost(beside), len(first.branches))
                if cost > self._budget:
                    break
                batch.append(job)
        return batch

    def _run(self, batch: list[Job]) -> list[Outcome]:
        before = astuple(self.scorer.stats)
        try:
            values = as_rows(self.scorer.run(batch[0].task, [job.request for job in batch]))
        except Exception as error:
            if len(batch) == 1:
                return [Outcome(error, Stats())]
            _log.exception("A batch failed, so its %d rows run one by one", len(batch))
            return [outcome for job in batch for outcome in self._run([job])]
        spent = Stats(*(n - was for n, was in zip(astuple(self.scorer.stats), before, strict=True)))
        self._report(len(batch), spent)
        total = sum(job.cost for job in batch)
        return [
            Outcome(value, _share(job, spent, job.cost / total))
            for job, value in zip(batch, values, strict=True)
        ]


def _share(job: Job, spent: Stats, fraction: float) -> Stats:
    computed, cached = spent.computed_tokens * fraction, spent.cached_tokens * fraction
    images = len({picture.number for fan in job.fans for picture in fan.pictures})
    return Stats(job.path_tokens, round(computed), round(cached), min(images, spent.encoded_images))
