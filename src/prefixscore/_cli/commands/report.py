import sys
from pathlib import Path
from typing import Annotated

import typer

from prefixscore._batch.summary import as_json
from prefixscore._cli.flags import with_flags
from prefixscore._errors import UsageError
from prefixscore._report import report as reports
from prefixscore._report.figures import ReportOptions
from prefixscore._report.page import as_page
from prefixscore._report.text import as_text


def register(app: typer.Typer) -> None:
    app.command()(with_flags(report))


def report(
    job: Annotated[str, typer.Argument(metavar="OUTPUT", help="A finished job's folder or URL.")],
    options: ReportOptions,
    other: Annotated[
        str | None, typer.Argument(metavar="[OTHER]", help="A job over the same rows, to compare.")
    ] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one page, with charts.")
    ] = None,
) -> None:
    """Give a finished job's figures, or compare two jobs. It loads no model."""
    folders = [Path(name).resolve() for name in (job, other) if name]
    if html and html.resolve().parent in folders and not html.name.startswith(("_", ".")):
        raise UsageError(
            f"readers would take {html} for a part of the output; name it _{html.name}"
        )
    figures, sections = reports.report(job, other, options)
    print(as_json(figures) if json else as_text(sections))
    if html:
        try:
            html.write_text(as_page(sections[0].title, sections), "utf-8", "backslashreplace")
        except OSError as error:
            raise UsageError(f"cannot write {html}: {error.strerror}") from error
        print(f"The page is in {html}.", file=sys.stderr)
