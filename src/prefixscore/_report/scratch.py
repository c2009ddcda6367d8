"""Temporary files, which keep a report's memory from growing with the job."""

import hashlib
import pickle
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from prefixscore._errors import RunError, first_line

_VALUES_IN_MEMORY = 256


@contextmanager
def scratch_file() -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(prefix="prefixscore-") as folder:
            yield Path(folder, "scratch")
    except (OSError, sqlite3.Error) as error:
        raise RunError(
            f"cannot write a temporary file: {getattr(error, 'strerror', 0) or first_line(error)}; "
            "set TMPDIR to a folder with more room"
        ) from error


class Shelf:
    """Python values by number, in a temporary database."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;"
            "CREATE TABLE numbered (key INTEGER PRIMARY KEY, value BLOB);"
            "CREATE TABLE shared (key BLOB PRIMARY KEY, value BLOB)"
        )
        self.share = lru_cache(_VALUES_IN_MEMORY)(self._share)
        self.shared = lru_cache(_VALUES_IN_MEMORY)(lambda key: self._read("shared", key))

    @staticmethod
    @contextmanager
    def temporary() -> Iterator["Shelf"]:
        with scratch_file() as path, closing(sqlite3.connect(path)) as database:
            yield Shelf(database)

    def put(self, values: Iterable[tuple[int, Any]]) -> None:
        rows = [(number, pickle.dumps(value)) for number, value in values]
        self._database.executemany("INSERT OR REPLACE INTO numbered VALUES (?, ?)", rows)

    def get(self, number: int) -> Any:
        return self._read("numbered", number)

    def _share(self, value: Any) -> bytes:
        """Keeps one copy of a value that many rows have, and gives its key for `shared`."""
        key = hashlib.sha256(data := pickle.dumps(value)).digest()[:12]
        self._database.execute("INSERT OR IGNORE INTO shared VALUES (?, ?)", (key, data))
        return key

    def _read(self, table: str, key: int | bytes) -> Any:
        query = f"SELECT value FROM {table} WHERE key = ?"
        found = self._database.execute(query, (key,)).fetchone()
        return found and pickle.loads(found[0])
