"""Choosing one split, such as "test", of an input that has several."""

import re
from collections.abc import Collection, Iterable

from prefixscore._errors import UsageError

ALL = "all"
_USUAL = "training|train|validation|valid|val|dev|testing|test|evaluation|eval"
_SHARD_NUMBER = re.compile(r"[-_.]?\d+(-of-\d+)?$")


def chosen_splits(asked: str | None, names: Collection[str], where: object) -> list[str]:
    """Those to read. Reading all of them unasked would mix training rows into a test."""
    if asked and asked in names:
        return [asked]
    if asked == ALL or (asked is None and len(names) == 1):
        return list(names)
    listed = ", ".join(names)
    if asked is None:
        raise UsageError(
            f"{where} has several splits ({listed}); choose one with --split, or pass --split all"
        )
    raise UsageError(f"{where} has no split {asked!r}; it has {listed or 'no splits'}")


def files_by_split(paths: Iterable[str], asked: str | None) -> dict[str, list[str]]:
    """From names such as `test/a.csv`, `data/test-00000-of-00001.parquet` and `arc_test.jsonl`."""
    own = [] if asked in (None, ALL) else [re.escape(str(asked))]
    word = re.compile(f"(?<![a-z])({'|'.join([*own, _USUAL])})(?![a-z])", re.IGNORECASE)

    def spelt(name: str) -> str:
        return asked if asked and name.lower() == asked.lower() else name.lower()

    named, mentioned = dict[str, list[str]](), list[tuple[str, str, str]]()
    for path in paths:
        if split := _named_split(path, word):
            named.setdefault(spelt(split), []).append(path)
        elif names := [name for name in _names(path) if word.search(name)]:
            mentioned.append((path, spelt(word.findall(names[-1])[-1]), names[-1]))
    found = dict(named)
    for path, split, name in mentioned:  # beside train, auxiliary_train may be a split of its own
        if split == asked and split in named:
            raise UsageError(
                f"--split {asked} may or may not include {path}, beside {named[split][0]}; name "
                "the files to read in INPUT instead"
            )
        found.setdefault(name if split in named else split, []).append(path)
    return dict(sorted(found.items()))


def _named_split(path: str, word: re.Pattern[str]) -> str | None:
    """The split that the whole name of the file, or of one of its folders, gives."""
    if partition := re.search(r"(?:^|/)split=([^/]+)/", path):
        return partition[1]
    *folders, stem = _names(path)
    if name := next(filter(word.fullmatch, [*folders, stem, _SHARD_NUMBER.sub("", stem)]), None):
        return name
    shard = re.match(r"(.+)-\d{5}-of-\d{5}", stem)  # as `datasets` names them
    return shard[1] if shard and not any(map(word.search, folders)) else None


def _names(path: str) -> list[str]:
    """Those of its folders, and its own without the suffixes."""
    return re.sub(r"(\.(jsonl?|ndjson|csv|tsv|txt|parquet))?\.\w+$", "", path).split("/")
