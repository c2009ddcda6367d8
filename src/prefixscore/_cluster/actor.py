"""A job's actors. The one that scores also finds out whether a part keeps killing it."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray

from prefixscore._batch.stages import PartReader, PartScorer, part_of
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder
from prefixscore._cluster.worker import check_in_reach, naming_the_node, settle
from prefixscore._errors import RunError, UsageError
from prefixscore._model import ModelOptions, quiet_libraries
from prefixscore._table.task import Task

TRIES_PER_PART = 3


class ReaderActor(PartReader):
    @naming_the_node()
    def __call__(self, ticket: pa.Table) -> pa.Table:
        return super().__call__(ticket)


class ScorerActor(PartScorer):
    def __init__(
        self,
        model: ModelOptions,
        task: Task[Any],
        output: OutputFolder,
        manifest: Manifest,
        *,
        referee: Any,
        at_once: int,
    ) -> None:
        self._referee, self._at_once = referee, at_once
        self._door, self._places = threading.Lock(), threading.Semaphore(at_once)
        # Idle threads that spin take a busy machine's cores from the threads that they wait for.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        # Ray reduces a constructor's error to text, so it is raised from the first call instead.
        self._failure: Exception | None = None
        try:
            output.settle_dtype()  # if this node cannot read OUTPUT, say so before the long load
            quiet_libraries()
            check_in_reach(model)
            job = settle(model), task, output, manifest
            super().__init__(*job, parts_at_once=at_once, settle_dtype=self._agree)
        except (UsageError, RunError) as error:
            self._failure = error

    @naming_the_node()
    def __call__(self, parcel: pa.Table) -> pa.Table:  # type: ignore[override]
        if self._failure:
            raise self._failure
        part = part_of(parcel)
        # A part that was begun before runs alone, so that another is not blamed for its deaths.
        begun_before = ray.get(self._referee.attempts.remote(part)) > 0
        with self._taking(self._at_once if begun_before else 1):
            if ray.get(self._referee.add_attempt.remote(part)) > TRIES_PER_PART:
                raise DeadlyPartError(part)
            return super().__call__(parcel)

    def _agree(self, dtype: str) -> Manifest:
        return ray.get(self._referee.settle_dtype.remote(dtype))

    @contextmanager
    def _taking(self, places: int) -> Iterator[None]:
        with self._door:
            for _ in range(places):
                self._places.acquire()
        try:
            yield
        finally:
            self._places.release(places)


class Referee:
    """Outlives the actors, to tell which part they die on and to hold them to one dtype.

    If it dies, attempts count afresh. The dtype is in the manifest.
    """

    def __init__(self, output: OutputFolder) -> None:
        self._output = output
        self._counts: Counter[int] = Counter()

    def settle_dtype(self, chosen: str) -> Manifest:
        return self._output.settle_dtype(chosen)

    def attempts(self, part: int) -> int:
        return self._counts[part]

    def add_attempt(self, part: int) -> int:
        self._counts[part] += 1
        return self._counts[part]


class DeadlyPartError(Exception):
    """Its argument is the number of a part that keeps killing its actor."""
