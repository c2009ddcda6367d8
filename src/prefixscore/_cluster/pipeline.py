"""The batch pipeline on Ray Data: part numbers -> readers -> `Scorer` actors."""

import logging
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from prefixscore._batch.options import JobOptions
from prefixscore._batch.parts import PARTS_IN_A_GPU_ACTOR
from prefixscore._batch.sorting import KEY, Sort
from prefixscore._batch.stages import Plan
from prefixscore._cluster.actor import (
    TRIES_PER_PART,
    DeadlyPartError,
    ReaderActor,
    Referee,
    ScorerActor,
)
from prefixscore._cluster.crew import Crew
from prefixscore._cluster.growth import growing, node_to_expect
from prefixscore._cluster.pool import Pool, plan_pool
from prefixscore._cluster.waiting import Wait
from prefixscore._cluster.worker import Shared, apply, naming_the_node
from prefixscore._errors import RunError, UsageError, first_line
from prefixscore._inputs.locations import SHARE_ADVICE
from prefixscore._inputs.spread import Item, Result
from prefixscore._inputs.stores.access import DeniedError
from prefixscore._model import Model

# Ray spends a retry every 5 s while an actor is out of reach, so these last for an hour.
_RETRIES = {"max_restarts": 32, "max_task_retries": 720}
_MOST_TASKS, _TASKS_AT_ONCE = 4096, 512
_PARTS_HELD = 2  # for each that an actor is scoring, so that the next is at hand
_A_TASKS_NEEDS = {"CPU": 1.0}, "a task that reads the files"
_ON_EACH_NODE = "Each node needs its own: the command's environment does not reach the workers"


class RayExecutor:
    def __init__(self, model: Model, options: JobOptions, *, private: bool) -> None:
        self._model, self._options, self._private = model, options, private
        self.wait = Wait()

    @property
    def gpu_actors(self) -> int:
        return self._pool.initial if self._pool.gpus else 0

    @property
    def computes_on_gpu(self) -> bool:
        return self._pool.gpus > 0 and self._model.options.device != "cpu"

    def map(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        task, shared = ray.remote(scheduling_strategy="SPREAD")(apply), Shared(work)
        size, started = -(-len(items) // _MOST_TASKS), deque[Any]()
        results = list[Result]()

        def collect(until: int) -> None:
            while len(started) > until:
                results.extend(ray.get(started.popleft()))
                self.wait.note(f"{len(results):,} of {len(items):,} pieces done")

        # Few wait at a time, since cancelling a task as it ends can crash Ray's driver.
        with self._explained(), self.wait.needing(*_A_TASKS_NEEDS):
            for start in range(0, len(items), size):
                collect(until=_TASKS_AT_ONCE - 1)
                started.append(task.remote(shared, items[start : start + size]))
            collect(until=0)
        return results

    def sort(self, sort: Sort) -> Iterator[pa.Table]:
        shared = Shared(sort)

        def keyed(ticket: pa.Table) -> Iterator[pa.Table]:
            with naming_the_node():
                for span in ticket.to_pylist():
                    yield from shared.value.keyed(range(span["start"], span["stop"]))

        def stored(run: pa.Table) -> Iterator[pa.Table]:
            if len(run):
                with naming_the_node():
                    yield shared.value.store(run)

        spans = [{"start": span.start, "stop": span.stop} for span in sort.spans(_MOST_TASKS)]
        blocks: dict[str, Any] = {"batch_size": None, "batch_format": "pyarrow"}
        with _our_context(), self._explained(), self.wait.needing(*_A_TASKS_NEEDS):
            tickets = ray.data.from_items(spans, override_num_blocks=len(spans))
            runs = tickets.map_batches(keyed, **blocks).sort(KEY)
            yield from _blocks(runs.map_batches(stored, **blocks))

    def run(self, plan: Plan, parts: list[int]) -> Iterator[pa.Table]:
        output = plan.output.location
        if not self._private and output.is_local and "/runtime_resources/" in output.path:
            raise UsageError(
                f"{output} is in the job's working directory, which Ray deletes; {SHARE_ADVICE}"
            )
        pool, left = self._pool, len(parts)

        def missing() -> int:
            if not (present := len(scorers.members())):
                return 0  # Ray Data's first actors have first claim on the room that there is
            useful = -(-left // (_PARTS_HELD * _at_once(pool)))  # more would be handed no part
            return min(useful, pool.largest or useful) - present

        try:
            with (
                Crew() as helpers,
                Crew() as scorers,
                nullcontext() if self._private else growing(pool.room, missing),
                _our_context(target_max_block_size=None),  # a part is never split
                self._explained(),
                self.wait.needing(pool.room, "an actor"),
            ):
                for receipt in _blocks(self._dataset(plan, parts, helpers, scorers)):
                    left -= 1
                    yield receipt
        except DeadlyPartError as error:
            raise RunError(
                f"{plan.inputs.describe(plan.manifest.rows_of(error.args[0]))} killed their actor "
                f"{TRIES_PER_PART} times. If memory ran out, lower --max-batch-tokens or --actors"
            ) from error

    @cached_property
    def _pool(self) -> Pool:
        model, nodes = self._model, [node["Resources"] for node in ray.nodes() if node["Alive"]]
        if not (self._private or any(node.get("CPU") for node in nodes)):
            nodes += node_to_expect()
        weight_bytes = model.checkpoint.rough_weights * (
            4 if model.options.dtype in ("auto", "float32", "int16") else 2
        )
        return plan_pool(
            nodes, model.options.device, self._options, weight_bytes, can_grow=not self._private
        )

    def _dataset(self, plan: Plan, parts: list[int], helpers: Crew, scorers: Crew) -> Any:
        # Ray ignores a soft wish for an actor that takes no resources, and any other node may die.
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        undying = {"max_restarts": -1, "max_task_retries": -1, "scheduling_strategy": here}
        referee = ray.remote(num_cpus=0, **undying, **helpers.enrol())(Referee).remote(plan.output)
        pool, manifest = self._pool, plan.manifest
        largest = min(pool.largest or len(parts), len(parts))
        initial = min(pool.initial, largest)
        model, at_once = pool.placed(plan.model), _at_once(pool)
        # Each block is one row, which stands for one whole part. Readers take no CPU, or the pool
        # could hold them all and starve its own input.
        whole: dict[str, Any] = {"batch_size": 1, "batch_format": "pyarrow", **_RETRIES}
        return (
            ray.data.from_items([{"part": part} for part in parts], override_num_blocks=len(parts))
            .map_batches(
                ReaderActor,
                fn_constructor_args=(plan.inputs, manifest),
                compute=ray.data.ActorPoolStrategy(size=1 + initial // 8),
                ray_remote_args_fn=helpers.enrol,
                num_cpus=0,
                **whole,
            )
            .map_batches(
                ScorerActor,
                fn_constructor_args=(model, plan.task, plan.output, manifest),
                fn_constructor_kwargs={"referee": referee, "at_once": at_once},
                compute=ray.data.ActorPoolStrategy(
                    min_size=initial,
                    max_size=largest,
                    max_tasks_in_flight_per_actor=_PARTS_HELD * at_once,
                    max_concurrent_calls_per_actor=at_once,
                    enable_true_multi_threading=at_once > 1,
                ),
                ray_remote_args_fn=scorers.enrol,
                num_cpus=pool.cpus,
                num_gpus=pool.gpus,
                **whole,
            )
        )

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Raises our own error from inside Ray's wrappers, with the node on which it arose."""
        try:
            yield
        except (ray.exceptions.RayError, ray.data.exceptions.UserCodeException) as wrapped:
            error: BaseException = wrapped
            while type(error) not in (UsageError, DeniedError, RunError, DeadlyPartError):
                if not (inner := getattr(error, "cause", None) or error.__cause__):
                    cause = f"a worker failed: {type(error).__name__}: {first_line(error)}"
                    raise RunError(self._where(error) + cause) from wrapped
                error = inner
            if isinstance(error, DeadlyPartError):
                raise DeadlyPartError(*error.args) from wrapped
            where = self._where(error)
            advice = f". {_ON_EACH_NODE}" if where and isinstance(error, DeniedError) else ""
            raise type(error)(f"{where}{error}{advice}") from wrapped

    def _where(self, error: BaseException) -> str:
        node = None if self._private else getattr(error, "node", None)
        return f"on the node {node}: " if node else ""


def _at_once(pool: Pool) -> int:
    return PARTS_IN_A_GPU_ACTOR if pool.gpus else 1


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
    warnings.filterwarnings("ignore", "`ray_remote_args")  # the only way to bound retries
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
