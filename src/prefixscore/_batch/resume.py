"""What is in OUTPUT already: whether this job may go on there, and which of its parts are done."""

from dataclasses import fields, replace
from functools import partial
from typing import Any

from prefixscore._batch.options import JobOptions
from prefixscore._batch.store.images import images_in
from prefixscore._batch.store.manifest import Manifest, differences
from prefixscore._batch.store.output import SUCCESS, SUMMARY, OutputFolder, part_name
from prefixscore._batch.store.totals import Totals, totals_of
from prefixscore._engine.trie.fans import Method
from prefixscore._errors import UsageError
from prefixscore._inputs.images import folders_of
from prefixscore._inputs.scan import Inputs
from prefixscore._inputs.spread import Spread
from prefixscore._table.task import Task


def check_same_rules(stored: Manifest, output: OutputFolder) -> None:
    """For a job that has work left. If it has no part yet, it can be replaced instead."""
    if not stored.is_current and _has_parts(output):
        raise UsageError(
            f"{output.location} holds an unfinished job of a release with other rules; "
            "finish it with that release, or start afresh with --overwrite"
        )


def can_resume(stored: Manifest, asked: Manifest, task: Task[Any], output: OutputFolder) -> bool:
    """A different job is refused, unless it never got as far as writing anything."""
    # An option that is newer than the stored job had its default there.
    defaults = {field.name: field.default for field in (*fields(task), *fields(JobOptions))}
    settings = {name: defaults.get(name) for name in asked.settings} | stored.task_settings
    columns = stored.columns if stored.is_current else asked.columns  # types are rules too
    found = list(differences(replace(stored, settings=settings, columns=columns), asked))
    has_parts = _has_parts(output)
    if found and has_parts:
        listed = "; ".join(found[:5]) + (f"; and {len(found) - 5} more" if found[5:] else "")
        raise UsageError(
            f"{output.location} holds a different job: {listed}. "
            "Choose another OUTPUT, or pass --overwrite to replace it"
        )
    # If its model never ran, its dtype and parts may be meant for a GPU that was not there.
    return not found and (has_parts or (stored.is_current and stored.mode is not None))


def check_inputs_are_safe(output: OutputFolder, inputs: Inputs) -> None:
    for location, _ in (stamped for scanned in inputs.files for stamped in scanned.stamps):
        if output.may_replace(location):
            raise UsageError(
                f"the input {location} is one of OUTPUT's own files, so the job would destroy "
                "it; choose another OUTPUT"
            )


def check_no_strays(output: OutputFolder, stored: Manifest) -> None:
    if strays := output.stray_parts(stored):
        raise UsageError(
            f"{output.location} holds {strays[0]}, which is not one of the job's parts but "
            "would be read as one; move it away"
        )


def check_free(output: OutputFolder, *, overwrite: bool) -> None:
    for name in sorted(output.names()):
        in_the_way = name in (SUCCESS, SUMMARY) or name.endswith(".parquet")
        if in_the_way or not (overwrite or name.startswith((".", "_"))):
            raise UsageError(
                f"{output.location} holds {name}, which prefixscore did not write and will not "
                "remove; choose a new or empty folder"
            )


def take_stock(
    output: OutputFolder, manifest: Manifest, task: Task[Any], spread: Spread
) -> tuple[Totals, list[int]]:
    """The totals of the finished parts, and the numbers of the others."""
    totals = Totals(method=Method(manifest.mode, manifest.mode_reason, manifest.kernel))
    look = partial(_totals_of_part, output, manifest, task)
    found = spread(look, range(manifest.parts), output.size_of_parts())
    for own in filter(None, found):
        totals.add(own)
    totals.resumed_rows = totals.rows
    return totals, [part for part, own in enumerate(found) if own is None]


def _has_parts(output: OutputFolder) -> bool:
    return any(name.endswith(".parquet") for name in output.names())


def _totals_of_part(
    output: OutputFolder, manifest: Manifest, task: Task[Any], part: int
) -> Totals | None:
    try:
        with output.open_part(manifest, part) as parquet:
            table, images = parquet.read(), images_in(parquet)
    except UsageError:
        return None
    folders = folders_of(task)
    for (folder, path), digest in images.items():
        if folders and (now := folders.digest(folder, path)) != digest:
            change = "is new" if digest is None else "has changed" if now else "is gone"
            name = part_name(part, manifest.parts)
            raise UsageError(
                f"the image {path!r} {change} since {output.location / name} was scored. Remove "
                "that part to score its rows again, or pass --overwrite to start afresh"
            )
    return totals_of(task, table)
