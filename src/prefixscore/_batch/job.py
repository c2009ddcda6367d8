"""A batch job from start to end: check everything, do the unfinished parts, mark success."""

import json
import logging
from dataclasses import astuple, replace
from datetime import datetime
from typing import Any

from prefixscore._batch.baseline import with_sample_baseline
from prefixscore._batch.executor import Executor, Workers
from prefixscore._batch.grouping import Grouping, grouping_hint
from prefixscore._batch.options import JobOptions
from prefixscore._batch.parts import Workload
from prefixscore._batch.progress import ProgressDisplay
from prefixscore._batch.resume import (
    can_resume,
    check_free,
    check_inputs_are_safe,
    check_no_strays,
    check_same_rules,
    take_stock,
)
from prefixscore._batch.stages import Plan, read_receipt
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import MANIFEST, SUCCESS, OutputFolder
from prefixscore._batch.store.summary import store_summary
from prefixscore._batch.store.totals import Totals
from prefixscore._errors import RunError
from prefixscore._inputs.fingerprints import IN_RANGES, fingerprints
from prefixscore._inputs.images import with_folders
from prefixscore._inputs.locations import as_shown, parse_location
from prefixscore._inputs.scan import Inputs, scan_inputs
from prefixscore._model import Model
from prefixscore._model.options import default_dtype
from prefixscore._table.schema import fitted_to
from prefixscore._table.task import Task

_log = logging.getLogger(__name__)


def run_job(
    source: str,
    destination: str,
    model: Model,
    task: Task[Any],
    options: JobOptions,
    workers: Workers,
    progress: ProgressDisplay,
) -> Totals:
    """Run or resume a job."""
    progress.step(f"Opening {as_shown(destination)}")
    output = OutputFolder(parse_location(destination))
    output.check_not_a_file(destination)
    earlier = None if options.overwrite else output.read_manifest()
    if earlier and SUCCESS not in output.names():
        check_same_rules(earlier, output)
    spelt = earlier.columns if earlier else ()
    progress.step(f"Finding and checking the files of {as_shown(source)}")
    inputs = scan_inputs(
        parse_location(source), task, output.location, options=options, spelt=spelt, spread=workers
    )
    check_inputs_are_safe(output, inputs)
    task = with_folders(fitted_to(task, inputs.schema.names), inputs)
    progress.step(f"Checking the model {model.checkpoint.name}")
    task.check(model)
    progress.step("Taking the checksums of the input and the model")
    whole = {f["path"] for f in (earlier.inputs if earlier else ()) if IN_RANGES not in f["sha256"]}
    manifest = _describe(inputs, fingerprints(inputs, workers, whole=whole), model, task, options)

    progress.step(f"Looking for finished parts in {output.location}")
    with output.locked():
        stored, totals, pending = output.read_manifest(), Totals(), None
        if stored is None:
            check_free(output, overwrite=options.overwrite)
        else:
            check_no_strays(output, stored)
            if not options.overwrite and can_resume(stored, manifest, task, output):
                manifest = stored
                totals, pending = take_stock(output, manifest, task, workers)

        if pending:
            check_same_rules(manifest, output)
        if pending != []:
            if options.overwrite:
                output.remove_temporaries()
            in_order = inputs
            if options.group_prefixes:
                progress.step("Sorting the rows by prompt")
                inputs = Grouping(inputs, task.prompt_columns(), output, manifest).rows(workers)
            progress.step("Planning the parts, and measuring any sample baseline")
            executor, workload = workers.executor, Workload(inputs, model, task, workers)
            if pending is None:
                rows = options.rows_per_part or workload.rows_per_part(
                    gpu_actors=executor.gpu_actors, grouped=options.group_prefixes
                )
                manifest = replace(manifest, rows_per_part=rows)
            if manifest.dtype == "auto":
                manifest = replace(manifest, dtype=default_dtype(on_gpu=executor.computes_on_gpu))
            pinned = model.pinned(manifest.dtype)
            if pinned.compile == "auto" and executor.computes_on_gpu:
                left = inputs.rows - totals.rows
                if workload.repays_compiling(left, gpu_actors=executor.gpu_actors):
                    pinned = replace(pinned, compile="on")
            if stored and pending is None:
                output.remove_job(stored)
            output.remove([SUCCESS])
            output.write(MANIFEST, manifest.to_json())
            plan = Plan(inputs, output, manifest, pinned, task)
            plan = with_sample_baseline(plan, in_order, executor)
            progress(totals, inputs.rows)
            parts = pending or list(range(manifest.parts))
            manifest = _run_parts(plan, parts, executor, totals, progress)
            progress.step("Summing up")
            if not options.group_prefixes:
                totals.hint = grouping_hint(
                    output, manifest, task.prompt_columns(), totals, workers
                )

        totals.dtype, totals.by_current_rules = manifest.dtype, manifest.is_current
        output.remove_temporaries()
        store_summary(output, manifest, task, totals)
        if SUCCESS not in output.names():
            output.write(SUCCESS, b"")
    return totals


def _describe(
    inputs: Inputs, digests: list[str], model: Model, task: Task[Any], options: JobOptions
) -> Manifest:
    """The job as it is asked for. Its parts and an automatic dtype depend on where it runs."""
    names = "format", "split", "no_header", "limit", "sample", "group_prefixes"
    reading = {name: getattr(options, name) for name in names}
    reading["processor_options"] = model.options.processor_options or None
    return Manifest(
        task=task.name,
        **model.checkpoint.identity,
        dtype=model.options.dtype,
        settings=json.loads(json.dumps(task.identity() | reading)),
        inputs=[
            {"path": str(scanned.file.location), "sha256": digest, **scanned.shard.described()}
            for scanned, digest in zip(inputs.files, digests, strict=True)
        ],
        columns={field.name: str(field.type) for field in list(inputs.schema)[:-1]},
        rows_per_part=inputs.rows,
        began=datetime.now().isoformat(timespec="seconds"),
    )


def _run_parts(
    plan: Plan,
    parts: list[int],
    executor: Executor,
    totals: Totals,
    progress: ProgressDisplay,
) -> Manifest:
    """Gives the manifest, which now has the dtype and the mode that ran."""
    manifest, pending = plan.manifest, set(parts)
    for part, own in map(read_receipt, executor.run(plan, parts)):
        if part not in pending:
            continue  # a retry wrote the same file again
        pending.remove(part)
        if manifest.dtype == "half":
            manifest = plan.output.settle_dtype()
        for note in (note for note in own.notes if note not in totals.notes):
            _log.warning("%s", note)
        totals.add(own)
        used = totals.method
        if (manifest.mode, manifest.mode_reason, manifest.kernel) != astuple(used)[:3]:
            manifest = replace(
                manifest, mode=used.mode, mode_reason=used.reason, kernel=used.kernel
            )
            plan.output.write(MANIFEST, manifest.to_json())
        progress(totals, manifest.rows)
    if pending:
        raise RunError(f"{plan.inputs.describe(manifest.rows_of(min(pending)))} were not written")
    return manifest
