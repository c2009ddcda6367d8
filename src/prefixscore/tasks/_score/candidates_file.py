"""The same candidates for every row, from a file."""

import re

from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._table.rows import parse_list

_FIELD = re.compile(r"\s*\{[\w .\[\]-]+\}")


def read_candidates(path: str, encoding: str | None) -> list[str]:
    text = read_text(path, encoding)
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    # A space at a line's end cannot be seen, so it is never meant. A JSON list can hold one.
    candidates = [line.rstrip(" \t") for line in lines if line.strip()]
    try:
        candidates = parse_list(text)
    except RowError as error:
        # Lines such as "[PAD]" are candidates, but a list with a slip in it is not.
        if path.lower().endswith(".json") or re.match(r"\s*\[\s*[\"']", text):
            raise UsageError(f"{path} is not a valid JSON list") from error
        if field := next(filter(_FIELD.fullmatch, candidates), None):
            raise UsageError(
                f"{path} has the line {field!r}. To fill it from a column, use --candidate; to "
                "score it as it stands, write the file as a JSON list"
            ) from None
    if not candidates or not all(isinstance(candidate, str) for candidate in candidates):
        raise UsageError(f"{path} must hold candidates as text: one a line, or a JSON list")
    return candidates
