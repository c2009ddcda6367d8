"""What is in OUTPUT already: whether this job may go on there, and which of its parts are done."""

from dataclasses import replace
from functools import partial
from typing import Any

from prefixscore._batch.manifest import FORMAT_VERSION, Manifest, differences
from prefixscore._batch.output import SUCCESS, SUMMARY, OutputFolder
from prefixscore._batch.totals import Totals, totals_of
from prefixscore._engine.paths import Method
from prefixscore._errors import UsageError
from prefixscore._inputs.spread import Spread
from prefixscore._table.task import Task


def can_resume(stored: Manifest, asked: Manifest, output: OutputFolder) -> bool:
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


def _totals_of_part(
    output: OutputFolder, manifest: Manifest, task: Task[Any], part: int
) -> Totals | None:
    table = output.read_part(manifest, part)
    return None if table is None else totals_of(task, table)
