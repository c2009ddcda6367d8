"""The same candidates for every row, from a file."""

import logging
import re

from prefixscore._errors import RowError, UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._table.rows import parse_list

_log = logging.getLogger(__name__)


def read_candidates(path: str, encoding: str | None) -> list[str]:
    text = read_text(path, encoding)
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    candidates = [line for line in lines if line.strip()]
    try:
        candidates = parse_list(text)
    except RowError as error:
        # Lines such as "[PAD]" are candidates, but a list with a slip in it is not.
        if path.lower().endswith(".json") or re.match(r"\s*\[\s*[\"']", text):
            raise UsageError(f"{path} is not a valid JSON list") from error
    if not candidates or not all(isinstance(candidate, str) for candidate in candidates):
        raise UsageError(f"{path} must hold candidates as text: one a line, or a JSON list")
    if padded := [candidate for candidate in candidates if candidate != candidate.rstrip(" ")]:
        _log.warning("In %s, %r ends in a space, which is scored too.", path, padded[0])
    if fields := [text for text in candidates if re.fullmatch(r"\s*\{[\w .\[\]-]+\}\s*", text)]:
        advice = "To fill it from a column, use --candidate"
        _log.warning("In %s, %r is scored as it stands. %s.", path, fields[0], advice)
    return candidates
