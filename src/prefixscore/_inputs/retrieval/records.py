"""BEIR's `corpus.jsonl` and `queries.jsonl`, of which only the wanted records are ever kept."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.json_rows import RecordTexts, parse_record
from prefixscore._inputs.formats.shard import Wanted
from prefixscore._inputs.formats.text import encoding_of
from prefixscore._inputs.locations import Location
from prefixscore._inputs.watching import reading
from prefixscore._table.column_names import find_column
from prefixscore._table.rows import READ_ERROR


class Record(NamedTuple):
    id: str
    text: str


class Place(NamedTuple):
    number: int
    """Of the record, among all those in its file."""
    size: int
    digest: int


@dataclass(frozen=True)
class Records:
    texts: RecordTexts
    titled: bool
    """Whether a record's title goes before its text, as BEIR puts it before a document's."""
    notes: list[str]

    @staticmethod
    def of(file: Location, wanted: Wanted, *, titled: bool) -> "Records":
        with reading(file):
            encoding, guessed = encoding_of(file, wanted.encoding)
        notes = [guessed.format(file)] if guessed else []
        return Records(RecordTexts(file, encoding, wanted), titled, notes)

    def locate(self, ids: Collection[str], asker: Callable[[str], str]) -> dict[str, Place]:
        """Where each of these is. `asker` names the line that wants one which is not there."""
        file, found, faults, first_fault = self.texts.location, dict[str, Place](), 0, ""
        with reading(file):
            for number, (place, written) in enumerate(self.texts):
                if isinstance(record := self._parsed(place, written), str):
                    faults, first_fault = faults + 1, first_fault or record
                elif record.id in ids:
                    own = Place(number, len(record.text), hash(record.text))
                    if found.setdefault(record.id, own).digest != own.digest:
                        raise UsageError(
                            f"{place} of {file} repeats the id {record.id!r}, with another text"
                        )
        unread = f"{faults:,} of its records cannot be read ({first_fault})"
        if missing := [name for name in ids if name not in found]:
            more = f", nor {len(missing) - 1:,} more of the run's" if missing[1:] else ""
            why = f"; {unread}" if faults else ""
            raise UsageError(f"{asker(missing[0])}, but {file} does not have it{more}{why}")
        if faults:
            self.notes.append(f"{file} has all that the run needs, but {unread}.")
        return found

    def numbered(self, numbers: Collection[int]) -> Iterator[tuple[int, Record]]:
        """Those that `locate` found there. No other record is parsed."""
        last = max(numbers)
        for number, (place, written) in zip(range(last + 1), self.texts, strict=False):
            if number in numbers:
                if isinstance(record := self._parsed(place, written), str):
                    raise ValueError(record)
                yield number, record

    def _parsed(self, place: str, written: str) -> Record | str:
        """Or else what is wrong with it."""
        if READ_ERROR in (fields := parse_record(place, written)):
            return fields[READ_ERROR]
        name, title, text = (_as_text(fields.get(key)) for key in _keys(tuple(fields)))
        if not name:
            return f"{place} has no _id"
        if text is None and not (self.titled and title):
            return f"{place} has no text"
        whole = (
            " ".join(part.strip() for part in (title, text) if part).strip()
            if self.titled
            else str(text)
        )
        return Record(name.strip(), whole)


@lru_cache(64)
def _keys(given: tuple[str, ...]) -> list[str]:
    """Those of the id, the title and the text, as a record with these keys spells them."""
    found = {name: find_column(name, given) for name in ("_id", "id", "title", "text")}
    return [
        at[0] if at else "" for at in (found["_id"] or found["id"], found["title"], found["text"])
    ]


def _as_text(value: Any) -> str | None:
    return str(value) if type(value) in (str, int, float) else None
