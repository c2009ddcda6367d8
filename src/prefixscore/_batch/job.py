"""A batch job from start to end: check everything, do the unfinished parts, mark success."""

import json
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import astuple, dataclass, replace
from datetime import datetime
from typing import Any

from prefixscore._batch.corrections import check_same_rules
from prefixscore._batch.executor import Executor
from prefixscore._batch.manifest import FORMAT_VERSION, Manifest, differences
from prefixscore._batch.output import MANIFEST, SUCCESS, OutputFolder
from prefixscore._batch.parts import rows_per_part
from prefixscore._batch.stages import Plan, read_receipt
from prefixscore._batch.summary import Summary, summarize
from prefixscore._engine.paths import Method
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import Inputs, scan_inputs
from prefixscore._model import Model, ModelOptions
from prefixscore._model.options import GPUS_PER_ACTOR_HELP, check_gpu_share, default_dtype
from prefixscore._options import option
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class JobOptions(InputOptions):
    overwrite: bool = option(False, help="Start afresh, removing what prefixscore wrote to OUTPUT.")
    strict: bool = option(False, help="Exit with 1 if any row fails.")
    preview: bool = option(False, help="Show a few rows as the model will see them, and stop.")
    no_ray: bool = option(False, help="Run in this process, without Ray.")
    actors: int | None = option(
        None, minimum=1, help="Model replicas. Default: one a GPU, or one for every 8 CPUs."
    )
    gpus_per_actor: float | None = option(None, minimum=0, help=GPUS_PER_ACTOR_HELP)
    rows_per_part: int | None = option(
        None,
        minimum=1,
        help="Rows in each output file. Default: 32 to 4096 on a CPU, seconds of work on a GPU.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_gpu_share(self.gpus_per_actor)


def run_job(
    source: str,
    destination: str,
    model_options: ModelOptions,
    task: Task[Any],
    options: JobOptions,
    start_executor: Callable[[Model], AbstractContextManager[Executor]],
    on_progress: Callable[[Summary, int], None],
) -> Summary:
    """Run or resume a job. `on_progress` gets the summary so far and the number of all rows."""
    output = OutputFolder(parse_location(destination))
    earlier = None if options.overwrite else output.read_manifest()
    spelt = earlier.columns if earlier else ()
    inputs = scan_inputs(
        parse_location(source), task, output.location, options=options, spelt=spelt
    )
    task = task.for_columns(inputs.schema.names)
    model = Model(model_options)
    task.check(model)
    manifest = _describe(inputs, model, task, options)

    with output.locked():
        stored = output.read_manifest()
        if stored is None:
            _check_free(output, overwrite=options.overwrite)
        elif not options.overwrite and _can_resume(stored, manifest, output):
            manifest = stored
        resuming = manifest is stored
        summary, pending = _take_stock(output, manifest, task) if resuming else (Summary(), None)

        if pending:
            check_same_rules(manifest, output, inputs, model, task)
        if pending != []:
            with start_executor(model) as executor:
                if not resuming:
                    rows = options.rows_per_part or rows_per_part(
                        inputs, model, task, gpu_actors=executor.gpu_actors
                    )
                    manifest = replace(manifest, rows_per_part=rows)
                if manifest.dtype == "auto":
                    dtype = default_dtype(on_gpu=executor.computes_on_gpu)
                    manifest = replace(manifest, dtype=dtype)
                if stored and not resuming:
                    output.remove_job(stored)
                output.remove([SUCCESS])
                output.write(MANIFEST, manifest.to_json())
                plan = Plan(inputs, output, manifest, _pinned(model, manifest.dtype), task)
                on_progress(summary, inputs.rows)
                _run_parts(
                    plan, pending or list(range(manifest.parts)), executor, summary, on_progress
                )

        output.remove_temporaries()
        if SUCCESS not in output.names():
            output.write(SUCCESS, b"")
    return summary


def _describe(inputs: Inputs, model: Model, task: Task[Any], options: JobOptions) -> Manifest:
    """The job as it is asked for. Its parts and an automatic dtype depend on where it runs."""
    reading = {name: getattr(options, name) for name in ("split", "no_header", "limit")}
    return Manifest(
        task=task.name,
        **model.identity(),
        dtype=model.options.dtype,
        settings=json.loads(json.dumps(task.identity() | reading)),
        inputs=[
            {
                "path": str(scanned.file.location),
                "rows": scanned.shard.rows,
                "sha256": scanned.digest,
                "encoding": scanned.shard.encoding,
            }
            for scanned in inputs.files
        ],
        columns={field.name: str(field.type) for field in list(inputs.schema)[:-1]},
        rows_per_part=inputs.rows,
        began=datetime.now().isoformat(timespec="seconds"),
    )


def _can_resume(stored: Manifest, asked: Manifest, output: OutputFolder) -> bool:
    """A different job is refused, unless it never got as far as writing anything."""
    finished = SUCCESS in output.names()
    if finished and stored.format_version < FORMAT_VERSION:  # its input may now be typed otherwise
        asked = replace(asked, columns=stored.columns)
    found = list(differences(stored, asked))
    has_parts = any(name.endswith(".parquet") for name in output.names())
    if found and has_parts:
        listed = "; ".join(found[:5]) + (f"; and {len(found) - 5} more" if found[5:] else "")
        raise UsageError(
            f"{output.location} holds a different job: {listed}. "
            "Choose another OUTPUT, or pass --overwrite to replace it"
        )
    # If its model never ran, its dtype and parts may be meant for a GPU that was not there.
    return not found and (has_parts or stored.mode is not None)


def _check_free(output: OutputFolder, *, overwrite: bool) -> None:
    for name in sorted(output.names()):
        in_the_way = name == SUCCESS or name.endswith(".parquet")
        if in_the_way or not (overwrite or name.startswith((".", "_"))):
            raise UsageError(
                f"{output.location} holds {name}, which prefixscore did not write and will not "
                "remove; choose a new or empty folder"
            )


def _take_stock(
    output: OutputFolder, manifest: Manifest, task: Task[Any]
) -> tuple[Summary, list[int]]:
    """The summary of the finished parts, and the numbers of the others."""
    summary, pending = (
        Summary(method=Method(manifest.mode, manifest.mode_reason, manifest.kernel)),
        [],
    )
    for part in range(manifest.parts):
        table = output.read_part(manifest, part)
        if table is None:
            pending.append(part)
        else:
            summary.add(summarize(task, table))
    summary.resumed_rows = summary.rows
    return summary, pending


def _pinned(model: Model, dtype: Any) -> ModelOptions:
    """Options that load this very model on any worker, even if its Hub branch moves."""
    return replace(
        model.options,
        model=model.source.name,
        revision=model.source.commit,
        adapter=model.adapter.name if model.adapter else None,
        adapter_revision=model.adapter.commit if model.adapter else None,
        dtype=dtype,
    )


def _run_parts(
    plan: Plan,
    parts: list[int],
    executor: Executor,
    summary: Summary,
    on_progress: Callable[[Summary, int], None],
) -> None:
    manifest, pending = plan.manifest, set(parts)
    for part, report in map(read_receipt, executor.run(plan, parts)):
        if part not in pending:
            continue  # a retry wrote the same file again
        pending.remove(part)
        for note in (note for note in report.notes if note not in summary.notes):
            _log.warning("%s", note)
        summary.add(report)
        used = summary.method
        if (manifest.mode, manifest.mode_reason, manifest.kernel) != astuple(used)[:3]:
            manifest = replace(
                manifest, mode=used.mode, mode_reason=used.reason, kernel=used.kernel
            )
            plan.output.write(MANIFEST, manifest.to_json())
        on_progress(summary, manifest.rows)
    if pending:
        raise RunError(f"{plan.inputs.describe(manifest.rows_of(min(pending)))} were not written")
