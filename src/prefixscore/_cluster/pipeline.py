"""The batch pipeline on Ray Data: part numbers -> readers -> `Scorer` actors."""

import logging
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefixscore._batch.job import JobOptions
from prefixscore._batch.locations import SHARE_ADVICE
from prefixscore._batch.output import MANIFEST
from prefixscore._batch.stages import PartReader, PartScorer, Plan, part_of
from prefixscore._cluster.pool import plan_pool
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._model import quiet_libraries

_TRIES_PER_PART = 3
# Ray spends a retry every 5 s while an actor is out of reach, so these last for an hour.
_RETRIES = {"max_restarts": 32, "max_task_retries": 720}


class RayExecutor:
    def __init__(self, device: str, options: JobOptions, *, private: bool) -> None:
        self._private = private
        self._nodes = [node for node in ray.nodes() if node["Alive"]]
        resources = [node["Resources"] for node in self._nodes]
        self._pool = plan_pool(resources, device, options, can_grow=not private)

    def uses_gpu(self) -> bool:
        return self._pool.gpus > 0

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
        model = plan.model
        if model.device == "auto":
            model = replace(model, device="cuda" if pool.gpus else "cpu")
        # Each block is one whole part. Readers take no CPU, or the pool could
        # hold them all and starve its own input.
        whole: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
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
                fn_constructor_kwargs={"attempts": attempts, "threads": max(1, int(pool.cpus))},
                compute=ray.data.ActorPoolStrategy(
                    min_size=initial,
                    max_size=largest,
                    max_tasks_in_flight_per_actor=2,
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
    def __init__(self, *arguments: Any, attempts: Any, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)  # an inherited OMP_NUM_THREADS=1 would win otherwise
        quiet_libraries()
        self._attempts = attempts
        # Ray reduces a constructor's error to text, so it is raised from the first call instead.
        self._failure: UsageError | None = None
        try:
            super().__init__(*arguments)
        except UsageError as error:
            self._failure = error

    def __call__(self, table: pa.Table) -> pa.Table:
        if self._failure:
            raise self._failure
        if ray.get(self._attempts.add.remote(part_of(table))) > _TRIES_PER_PART:
            raise _DeadlyPartError(part_of(table))
        return super().__call__(table)


class _Attempts:
    """Outlives the actors, to tell which part they die on."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()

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
