import sys
from pathlib import Path
from typing import Annotated

import typer

from prefixscore._batch.store.output import MANIFEST, SUCCESS, SUMMARY, OutputFolder
from prefixscore._batch.store.summary import as_json
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._report import report as reports
from prefixscore._report.figures import ReportOptions
from prefixscore._report.finished import FinishedJob
from prefixscore._report.show.page import as_page
from prefixscore._report.show.text import as_text
from prefixscore._report.thumbnails import thumbnails


def report(
    job: Annotated[str, typer.Argument(metavar="OUTPUT", help="A finished job's folder or URL.")],
    options: ReportOptions,
    others: Annotated[
        list[str] | None,
        typer.Argument(metavar="[OTHER]...", help="Jobs over the same rows, to compare with it."),
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one page, with charts.")
    ] = None,
) -> None:
    """Give a finished job's figures, or compare several. It loads no model."""
    if html:
        _check_page(html)
    outputs = [job, *(others or ())]
    figures, sections = reports.report(outputs, options)
    try:
        print(as_json(figures) if json else as_text(sections), flush=True)
    except BrokenPipeError:
        raise  # the reader has seen enough, and the parser ends quietly
    except OSError as error:
        raise RunError(f"cannot print the report: {error.strerror}") from error
    if html:
        title = " and ".join(section.title for section in sections[: len(outputs)])
        names = {row["input"] for one in sections for row in one.table if "input" in row}
        page = as_page(title, sections, thumbnails(FinishedJob.open(job), names))
        _write_page(html, page.encode(errors="backslashreplace"))
        print(f"The page is in {html}.", file=sys.stderr)


def _check_page(page: Path) -> None:
    file = page.resolve()
    if not file.parent.is_dir():
        raise UsageError(f"cannot write {page}: there is no folder {file.parent}")
    if file.exists() and not file.is_file():
        raise UsageError(f"cannot write {page}: it is not a plain file")
    if (file.parent / MANIFEST).exists():
        if file.name in (MANIFEST, SUMMARY, SUCCESS):
            raise UsageError(f"{page} is one of the job's own files; give the page another name")
        if not file.name.startswith(("_", ".")):
            raise UsageError(
                f"readers would take {page} for a part of the output; name it _{file.name}"
            )


def _write_page(page: Path, data: bytes) -> None:
    """Whole or not at all, so that an old page outlives a full disk."""
    file = page.resolve()
    old = file.stat() if file.exists() else None
    OutputFolder(parse_location(str(file.parent))).write(file.name, data)
    if old:
        file.chmod(old.st_mode)
