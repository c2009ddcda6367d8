from dataclasses import dataclass

from prefixscore._errors import UsageError
from prefixscore._options import Options, option


@dataclass(frozen=True)
class InputOptions(Options):
    """How an INPUT is read."""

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
