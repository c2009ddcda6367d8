from dataclasses import dataclass
from typing import Literal

from prefixscore._errors import UsageError
from prefixscore._options import Options, flag, option

Format = Literal["parquet", "arrow", "jsonl", "json", "csv", "tsv", "text", "lines"]


@dataclass(frozen=True)
class InputOptions(Options):
    """How an INPUT is read."""

    format: Format | None = option(
        None,
        help="The files' format, if their names do not give it. text makes a row of each file, and "
        "lines of each line, in the column text.",
    )
    encoding: str | None = option(
        None,
        help="The encoding of text files that are not Unicode, such as cp1251. Default: a guess.",
    )
    split: str | None = option(None, help="The split to read, or all, if the input has several.")
    no_header: bool = option(False, help="CSV has no header; its columns are column_1, and so on.")
    limit: int | None = option(None, minimum=1, help="Read only the first N rows.")
    sample: int | None = option(
        None, minimum=1, help="Read only N rows, drawn by --seed from the whole input."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit and self.sample:
            raise UsageError("give either --limit or --sample, not both")
        if self.no_header and self.format not in (None, "csv", "tsv"):
            raise UsageError(f"--no-header is for CSV and TSV, not for --format {self.format}")


@dataclass(frozen=True)
class RetrievalOptions(InputOptions):
    """With a run, INPUT is a retrieval benchmark."""

    run: str | None = option(None, help="A TREC run to rerank. INPUT is then its BEIR folder.")
    depth: int | None = option(
        None, minimum=1, help="How many of each query's documents to take from --run. Default: 100."
    )
    qrels: str | None = option(
        None, help="The judgements of --run, as BEIR or TREC writes them. Default: the folder's."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("depth", "qrels"):
            if getattr(self, name) is not None and self.run is None:
                raise UsageError(f"{flag(name)} needs --run")
        for name in ("format", "no_header"):
            if getattr(self, name) and self.run is not None:
                raise UsageError(f"{flag(name)} cannot be used with --run")
        if self.qrels is not None and self.split:
            raise UsageError("--split chooses the folder's judgements, which --qrels replaces")
