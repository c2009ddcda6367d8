"""Choosing one split, such as "test", of an input that has several."""

import re
from collections.abc import Collection, Iterable

from prefixscore._errors import UsageError

_USUAL = "train|validation|valid|val|dev|test"


def check_split(asked: str | None, names: Collection[str], where: object) -> str:
    """The split to read. Reading all of them as one would mix training rows into a test."""
    if asked in names or (asked is None and len(names) == 1):
        return asked or next(iter(names))
    listed = ", ".join(names)
    if asked is None:
        raise UsageError(f"{where} has several splits ({listed}); choose one with --split")
    raise UsageError(f"{where} has no split {asked!r}; it has {listed or 'no splits'}")


def files_by_split(paths: Iterable[str], asked: str | None) -> dict[str, list[str]]:
    """From names such as `test/a.csv`, `data/test-00000-of-00001.parquet` and `arc_test.jsonl`."""
    names = _USUAL if asked is None else f"{re.escape(asked)}|{_USUAL}"
    paths, found = list(paths), dict[str, list[str]]()
    # The looser pattern would also take auxiliary_train for train.
    for before in ("^|/|split=", "[._-]"):
        taken = set(found)
        for path in paths:
            match = re.search(rf"(?:{before})({names})(?=[/.]|[_-]\d)", path)
            if match and match[1] not in taken:
                found.setdefault(match[1], []).append(path)
    return found
