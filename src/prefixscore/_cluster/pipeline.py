"""The batch pipeline on Ray Data: part numbers -> readers -> `Scorer` actors."""

import logging
import os
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefixscore._batch.job import JobOptions
from prefixscore._batch.output import MANIFEST
from prefixscore._batch.parts import PARTS_IN_A_GPU_ACTOR
from prefixscore._batch.stages import PartReader, PartScorer, Plan, part_of
from prefixscore._cluster.pool import plan_pool
from prefixscore._cluster.worker import settle
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._inputs.locations import SHARE_ADVICE
from prefixscore._model import ModelOptions

_TRIES_PER_PART = 3
# Ray spends a retry every 5 s while an actor is out of reach, so these last for an hour.
_RETRIES = {"max_restarts": 32, "max_task_retries": 720}


class RayExecutor:
    def __init__(self, device: str, options: JobOptions, *, private: bool) -> None:
        self._private = private
        self._nodes = [node for node in ray.nodes() if node["Alive"]]
        resources = [node["Resources"] for node in self._nodes]
        self._pool = plan_pool(resources, device, options, can_grow=not private)
        self.gpu_actors = self._pool.initial if self._pool.gpus else 0
        self.computes_on_gpu = self._pool.gpus > 0 and device != "cpu"

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        if not self._private:
            self._check_visible(plan)
        _configure_ray_data()
        # Ray ignores a soft wish for an actor that takes no resources, and any other node may die.
        here = _on_node(ray.get_runtime_context().get_node_id(), soft=False)
        attempts = ray.remote(_Attempts).options(num_cpus=0, **here).remote()
        try:
            dataset = self._dataset(plan, parts, attempts)
            for bundle in dataset.iter_internal_ref_bundles():
                yield from ray.get(bundle.block_refs)
        except (ray.exceptions.RayError, ray.data.exceptions.UserCodeException) as error:
            raise _explain(error, plan) from error
        finally:
            ray.kill(attempts)

    def _dataset(self, plan: Plan, parts: list[int], attempts: Any) -> Any:
        pool, manifest = self._pool, plan.manifest
        largest = min(pool.largest or len(parts), len(parts))
        initial = min(pool.initial, largest)
        model, at_once = pool.placed(plan.model), PARTS_IN_A_GPU_ACTOR if pool.gpus else 1
        # Each block is one row, which stands for one whole part. Readers take no CPU, or the pool
        # could hold them all and starve its own input.
        whole: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow"}
        return (
            ray.data.from_items([{"part": part} for part in parts], override_num_blocks=len(parts))
            .map_batches(
                PartReader,
                fn_constructor_args=(plan.inputs, manifest),
                compute=ray.data.ActorPoolStrategy(size=1 + initial // 8),
                num_cpus=0,
                **whole,
                **_RETRIES,
            )
            .map_batches(
                ScorerActor,
                fn_constructor_args=(model, plan.task, plan.output, manifest),
                fn_constructor_kwargs={"attempts": attempts, "at_once": at_once},
                compute=ray.data.ActorPoolStrategy(
                    min_size=initial,
                    max_size=largest,
                    max_tasks_in_flight_per_actor=2 * at_once,
                    max_concurrent_calls_per_actor=at_once,
                    enable_true_multi_threading=at_once > 1,
                ),
                num_cpus=pool.cpus,
                num_gpus=pool.gpus,
                **whole,
                **_RETRIES,
            )
        )

    def _check_visible(self, plan: Plan) -> None:
        output = plan.output.location
        if output.is_local and "/runtime_resources/" in output.path:
            raise UsageError(
                f"{output} is in the job's working directory, which Ray deletes; {SHARE_ADVICE}"
            )
        locations = [plan.inputs.files[0].file.location, output / MANIFEST]
        paths = [location.path for location in locations if location.is_local]
        paths += [plan.model.model] if os.path.isabs(plan.model.model) else []
        unseen = ray.remote(num_cpus=0)(_unseen)
        looks = [unseen.options(**_on_node(node["NodeID"])).remote(paths) for node in self._nodes]
        for node, missing in zip(self._nodes, ray.get(looks), strict=True):
            if missing:
                path = missing[0].removesuffix(f"/{MANIFEST}")
                raise UsageError(f"the node {node['NodeName']} cannot see {path}; {SHARE_ADVICE}")


class ScorerActor(PartScorer):
    def __init__(self, model: ModelOptions, *job: Any, attempts: Any, at_once: int) -> None:
        self._attempts, self._at_once = attempts, at_once
        self._door, self._places = threading.Lock(), threading.Semaphore(at_once)
        # Ray reduces a constructor's error to text, so it is raised from the first call instead.
        self._failure: UsageError | None = None
        try:
            super().__init__(settle(model), *job, parts_at_once=at_once)
        except UsageError as error:
            self._failure = error

    def __call__(self, parcel: pa.Table) -> pa.Table:
        if self._failure:
            raise self._failure
        part = part_of(parcel)
        # A part that was begun before runs alone, so that another is not blamed for its deaths.
        begun_before = ray.get(self._attempts.count.remote(part)) > 0
        with self._taking(self._at_once if begun_before else 1):
            if ray.get(self._attempts.add.remote(part)) > _TRIES_PER_PART:
                raise _DeadlyPartError(part)
            return super().__call__(parcel)

    @contextmanager
    def _taking(self, places: int) -> Iterator[None]:
        with self._door:
            for _ in range(places):
                self._places.acquire()
        try:
            yield
        finally:
            self._places.release(places)


class _Attempts:
    """Outlives the actors, to tell which part they die on."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

    def count(self, part: int) -> int:
        return self._counts[part]

    def add(self, part: int) -> int:
        self._counts[part] += 1
        return self._counts[part]


class _DeadlyPartError(Exception):
    """Its argument is the number of a part that keeps killing its actor."""


def _unseen(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def _on_node(node_id: str, *, soft: bool = True) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=soft)}


def _configure_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.target_max_block_size = None  # a part is never split
    context.execution_no_progress_timeout_s = -1  # a large model on a CPU is slow, not stuck
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to bound retries
    for handler in logging.getLogger("ray.data").handlers:
        if handler.name == "console":  # the log file in Ray's session folder stays
            handler.setLevel(logging.CRITICAL + 1)


def _explain(error: BaseException, plan: Plan) -> Exception:
    """Our own error from inside Ray's wrappers."""
    while inner := getattr(error, "cause", None) or error.__cause__:
        if type(error) in (UsageError, RunError):
            break
        error = inner
    if isinstance(error, UsageError | RunError):
        return error
    if isinstance(error, _DeadlyPartError):
        return RunError(
            f"{plan.inputs.describe(plan.manifest.rows_of(error.args[0]))} killed their actor "
            f"{_TRIES_PER_PART} times. If memory ran out, lower --max-batch-tokens or --actors"
        )
    return RunError(f"a worker failed: {type(error).__name__}: {first_line(error)}")
