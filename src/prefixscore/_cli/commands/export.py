from dataclasses import asdict
from typing import Annotated

import typer

from prefixscore._export import export as exporting
from prefixscore._export.query import ExportOptions


def export(
    job: Annotated[str, typer.Argument(metavar="OUTPUT", help="A finished job's folder or URL.")],
    file: Annotated[
        str, typer.Argument(metavar="FILE", help="A .csv, .jsonl, .parquet or .trec file to write.")
    ],
    options: ExportOptions,
) -> None:
    """Write a finished job's rows as one file. It loads no model."""
    print(exporting.export(job, file, **asdict(options)))
