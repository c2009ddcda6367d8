"""Small copies of the images of the rows that a page lists."""

import base64
from collections.abc import Collection
from contextlib import suppress

from prefixscore._batch.store.images import images_in
from prefixscore._errors import RowError, RunError, UsageError
from prefixscore._inputs.images import Seen, noting_reads, with_folders
from prefixscore._inputs.locations import parse_location
from prefixscore._report.finished import FinishedJob
from prefixscore._table.image_task import ImageTask
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns

_SIDE = 192  # twice what the page shows, for dense screens


def thumbnails(job: FinishedJob, names: Collection[str]) -> dict[str, list[str]]:
    """`data:` URLs by the rows' names. A file that has gone or changed since the job has none."""
    task, found = job.task, dict[str, list[str]]()
    if not (names and isinstance(task, ImageTask) and task.may_have_images):
        return found
    with suppress(UsageError):  # the report stands without them
        task = with_folders(task, [parse_location(file["path"]) for file in job.manifest.inputs])
    for number in range(job.manifest.parts):
        with job.output.open_part(job.manifest, number) as part:
            origins = [task.column_prefix + name for name in ("source_file", "source_row")]
            own = list(map(job.row_name, *part.read(origins).to_pydict().values()))
            if not (wanted := [row for row, name in enumerate(own) if name in names]):
                continue
            rows, scored = read_rows(part.read().take(wanted), input_columns(task)), images_in(part)
        for place, row in zip(wanted, rows, strict=True):
            with suppress(RowError, RunError, UsageError):
                files = noting_reads(task, seen := Seen()).marked(row).files
                if files and seen.items() <= scored.items():
                    found[own[place]] = [_as_url(file.thumbnail(_SIDE)) for file in files]
    return found


def _as_url(jpeg: bytes) -> str:
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"
