"""Choosing rows and columns. DuckDB does it, and sorts on disk what does not fit its memory."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._export.rows import POSITION, JobRows
from prefixscore._options import Options, flag, option
from prefixscore._report.observations import CONFIDENCE
from prefixscore._report.scratch import scratch_file
from prefixscore._table.rows import JSON_TEXT

_BARE_CONFIDENCE = re.compile(rf"(?<![\w.]){CONFIDENCE}\b", re.IGNORECASE)
_NOT_A_NAME = re.compile(rf"""'[^']*'|\."{CONFIDENCE}"|\bas\s+"?{CONFIDENCE}\b""", re.IGNORECASE)


@dataclass(frozen=True)
class ExportOptions(Options):
    where: str | None = option(None, help="Keep the rows that pass this SQL: 'perplexity < 50'.")
    order_by: str | None = option(
        None, help="Sort by this SQL: 'confidence DESC'. Default, and for ties: the input's order."
    )
    columns: str | None = option(
        None, help="Columns or SQL expressions, with commas between. Default: all."
    )
    limit: int | None = option(None, minimum=1, help="Write only the first N rows.")
    keep_failed: bool = option(False, help="Also write the rows that failed.")

    @property
    def expressions(self) -> dict[str, str]:
        """Those that are given, by their flags."""
        given = {flag(name): getattr(self, name) for name in ("where", "order_by", "columns")}
        return {name: text for name, text in given.items() if text is not None}


@dataclass(frozen=True)
class Selection:
    """The rows to write. None is read until a writer asks for them."""

    relation: Any
    names: list[str]
    """Of its columns, as the file is to have them."""
    rows_at_once: int

    @property
    def columns(self) -> Iterator[tuple[str, str, Any]]:
        """Each one's name, the SQL for it, and its type in DuckDB."""
        for place, (name, kind) in enumerate(zip(self.names, self.relation.types, strict=True), 1):
            yield name, f"#{place}", kind

    def read(self, expressions: Sequence[str] = ("*",)) -> pa.RecordBatchReader:
        return self.relation.project(", ".join(expressions)).to_arrow_reader(self.rows_at_once)


@contextmanager
def selected(rows: JobRows, options: ExportOptions, memory: str) -> Iterator[Selection]:
    import duckdb

    _check_confidence(rows, options)
    settings: Any = {"threads": 1, "memory_limit": memory, "python_enable_replacements": False}
    with scratch_file() as spill, duckdb.connect(config=settings) as database:
        database.execute("SET temp_directory = ?", [str(spill)])
        database.execute("SET enable_external_access = false")  # no file is read, nothing fetched
        database.execute("SET enable_progress_bar = false")
        relation = database.from_arrow(rows)
        # DuckDB renames a column that differs from another only in case.
        own_names = dict(zip(relation.columns, rows.schema.names, strict=True))
        typed = (
            f"{name}::JSON AS {name}" if field.metadata == JSON_TEXT else name
            for name, field in zip(map(quoted, own_names), rows.schema, strict=True)
        )
        relation.project(", ".join(typed)).create_view("job")

        def step(name: str, apply: Callable[[str], Any], text: str) -> Any:
            try:
                return apply(text)
            except duckdb.Error as error:
                listed = ", ".join(rows.schema.names[:-1])
                hint = f". The columns are {listed}" * ("column" in str(error).lower())
                given = options.expressions.get(name)
                raise UsageError(f"{name} {given!r}: {cause_of(error)}{hint}") from None

        relation = database.view("job")
        if options.where is not None:
            relation = step("--where", relation.filter, options.where)
        if options.order_by is not None:  # on a line of its own, as it may end in a comment
            relation = step("--order-by", relation.order, f"{options.order_by}\n, {POSITION}")
        elif rows.job.manifest.settings.get("group_prefixes"):
            relation = relation.order(POSITION)
        relation = relation.project(f"* EXCLUDE ({POSITION})").set_alias("job")
        if options.columns is not None:
            listed = _with_quotes(options.columns, own_names)
            relation = step("--columns", relation.project, listed)
        names = [own_names.get(name, name) for name in relation.columns]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"--columns gives {twice[0]!r} twice; rename one with AS")
        relation = relation.limit(options.limit) if options.limit else relation
        yield Selection(relation, names, rows.rows_at_once)


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, 2 * mark) + mark


def cause_of(error: BaseException) -> str:
    gist = str(error).strip().partition("\n")[0]
    return re.sub(r"^([A-Z][\w ]* Error: )+| in FROM clause!$", "", gist)[:300]


def _with_quotes(columns: str, own_names: dict[str, str]) -> str:
    """A plain list of names needs none, even for `query-id` or `order`."""
    known = {own: name for name, own in own_names.items()}
    names = [name.strip() for name in columns.split(",")]
    is_plain = set(names) <= known.keys()
    return ", ".join(quoted(known[name]) for name in names) if is_plain else columns


def _check_confidence(rows: JobRows, options: ExportOptions) -> None:
    has_own = CONFIDENCE in map(str.lower, rows.job.columns)
    for name, text in options.expressions.items():
        if _BARE_CONFIDENCE.search(_NOT_A_NAME.sub("", text)):
            if has_own and rows.confidence:
                raise UsageError(
                    f"{name}: the input has its own column {CONFIDENCE}. Write job.{CONFIDENCE} "
                    f"for that one, or {rows.confidence} for the pick's probability"
                )
            if not has_own and getattr(rows.job.task, "top_k", None):
                raise UsageError(f"{name}: a job with --top-k has no probabilities")
