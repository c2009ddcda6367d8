"""The batch pipeline on Ray Data: part numbers -> readers -> `Scorer` actors."""

import gc
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefixscore._batch.options import JobOptions
from prefixscore._batch.parts import PARTS_IN_A_GPU_ACTOR
from prefixscore._batch.sorting import KEY, Sort
from prefixscore._batch.stages import PartReader, Plan
from prefixscore._batch.store.output import MANIFEST
from prefixscore._cluster.actor import TRIES_PER_PART, DeadlyPartError, Referee, ScorerActor
from prefixscore._cluster.pool import Pool, plan_pool
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._inputs.locations import SHARE_ADVICE
from prefixscore._inputs.spread import Item, Result
from prefixscore._model import Model, quiet_libraries

# Ray spends a retry every 5 s while an actor is out of reach, so these last for an hour.
_RETRIES = {"max_restarts": 32, "max_task_retries": 720}
_MOST_TASKS, _TASKS_AT_ONCE = 4096, 512


class RayExecutor:
    def __init__(self, model: Model, options: JobOptions, *, private: bool) -> None:
        self._model, self._options, self._private = model, options, private

    @property
    def gpu_actors(self) -> int:
        return self._pool.initial if self._pool.gpus else 0

    @property
    def computes_on_gpu(self) -> bool:
        return self._pool.gpus > 0 and self._model.options.device != "cpu"

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        task, shared = ray.remote(scheduling_strategy="SPREAD")(_apply), ray.put(work)
        size, started = -(-len(items) // _MOST_TASKS), list[Any]()
        # Few wait at a time, since cancelling a task as it ends can crash Ray's driver.
        with _explained():
            for start in range(0, len(items), size):
                if len(started) >= _TASKS_AT_ONCE:
                    ray.get(started[-_TASKS_AT_ONCE])
                started.append(task.remote(shared, items[start : start + size]))
            return [result for some in ray.get(started) for result in some]

    def sort(self, sort: Sort) -> Iterator[pa.Table]:
        def keyed(ticket: pa.Table) -> Iterator[pa.Table]:
            for span in ticket.to_pylist():
                yield from sort.keyed(range(span["start"], span["stop"]))

        def stored(run: pa.Table) -> Iterator[pa.Table]:
            if len(run):
                yield sort.store(run)

        spans = [{"start": span.start, "stop": span.stop} for span in sort.spans(_MOST_TASKS)]
        blocks: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
        with _our_context(), _explained():
            tickets = ray.data.from_items(spans, override_num_blocks=len(spans))
            runs = tickets.map_batches(keyed, **blocks).sort(KEY)
            yield from _blocks(runs.map_batches(stored, **blocks))

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        if not self._private:
            self._check_visible(plan)
        # Ray ignores a soft wish for an actor that takes no resources, and any other node may die.
        here = _on_node(ray.get_runtime_context().get_node_id(), soft=False)
        undying = {"max_restarts": -1, "max_task_retries": -1}
        referee = ray.remote(Referee).options(num_cpus=0, **here, **undying).remote(plan.output)
        try:
            with _our_context(target_max_block_size=None), _explained():  # a part is never split
                yield from _blocks(self._dataset(plan, parts, referee))
        except DeadlyPartError as error:
            raise RunError(
                f"{plan.inputs.describe(plan.manifest.rows_of(error.args[0]))} killed their actor "
                f"{TRIES_PER_PART} times. If memory ran out, lower --max-batch-tokens or --actors"
            ) from error
        finally:
            ray.kill(referee)

    @cached_property
    def _nodes(self) -> list[dict[str, Any]]:
        return [node for node in ray.nodes() if node["Alive"]]

    @cached_property
    def _pool(self) -> Pool:
        model, resources = self._model, [node["Resources"] for node in self._nodes]
        weight_bytes = model.checkpoint.rough_weights * (
            4 if model.options.dtype in ("auto", "float32") else 2
        )
        return plan_pool(
            resources, model.options.device, self._options, weight_bytes, can_grow=not self._private
        )

    def _dataset(self, plan: Plan, parts: list[int], referee: Any) -> Any:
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
                fn_constructor_kwargs={"referee": referee, "at_once": at_once},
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


def _unseen(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def _on_node(node_id: str, *, soft: bool = True) -> dict[str, Any]:
    return {"scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=soft)}


def _apply(work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    quiet_libraries()
    return list(map(work, items))


def _blocks(dataset: Any) -> Iterator[pa.Table]:
    for bundle in dataset.iter_internal_ref_bundles():
        yield from filter(len, ray.get(bundle.block_refs))


@contextmanager
def _our_context(**settings: Any) -> Iterator[None]:
    """Ray Data's settings are the process's, and a program that called us wants its own back."""
    context = ray.data.DataContext.get_current().copy()
    context.execution_no_progress_timeout_s = -1  # a large model on a CPU is slow, not stuck
    context.raise_original_map_exception = True
    context.enable_progress_bars = context.print_on_execution_start = False
    for name, value in settings.items():
        setattr(context, name, value)
    warnings.filterwarnings("ignore", "`ray_remote_args`")  # the only way to bound retries
    # The log file in Ray's session folder stays.
    consoles = {h: h.level for h in logging.getLogger("ray.data").handlers if h.name == "console"}
    for handler in consoles:
        handler.setLevel(logging.CRITICAL + 1)
    try:
        with ray.data.DataContext.current(context):
            yield
    finally:
        for handler, level in consoles.items():
            handler.setLevel(level)


@contextmanager
def _explained() -> Iterator[None]:
    """Raises our own error from inside Ray's wrappers."""
    try:
        yield
    except (ray.exceptions.RayError, ray.data.exceptions.UserCodeException) as wrapped:
        _let_go_of_actors(wrapped)
        error: BaseException = wrapped
        while type(error) not in (UsageError, RunError, DeadlyPartError):
            if not (inner := getattr(error, "cause", None) or error.__cause__):
                cause = f"{type(error).__name__}: {first_line(error)}"
                raise RunError(f"a worker failed: {cause}") from wrapped
            error = inner
        raise type(error)(*error.args) from wrapped


def _let_go_of_actors(error: BaseException | None) -> None:
    """An actor keeps its GPU for as long as a frame of Ray Data's holds its handle."""
    while error:
        step, error.__context__ = error.__traceback__, None
        while step:  # the context managers that it passed through hold parts of this list too
            step.tb_next, step = None, step.tb_next
        error = error.with_traceback(None).__cause__
    gc.collect()
