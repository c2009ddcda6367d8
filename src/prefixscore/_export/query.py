"""Choosing rows, their order and their columns, with DuckDB's SQL."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from prefixscore._errors import RunError, UsageError
from prefixscore._export.ordering import reordered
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
    limit: int | None = option(None, minimum=1, help="Take only the first N of those rows.")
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
        # DuckDB renames a column that differs from another only in case.
        own_names = dict(zip(database.from_arrow(rows).columns, rows.schema.names, strict=True))
        typed = ", ".join(
            f"{name}::JSON AS {name}" if field.metadata == JSON_TEXT else name
            for name, field in zip(map(quoted, own_names), rows.schema, strict=True)
        )

        def step(name: str, apply: Callable[[str], Any], text: str) -> Any:
            try:
                return apply(text)
            except duckdb.Error as error:
                listed = ", ".join(rows.schema.names[:-1])
                hint = f". The columns are {listed}" * ("column" in str(error).lower())
                given = options.expressions.get(name)
                raise UsageError(f"{name} {given!r}: {_cause(error)}{hint}") from None

        def projected(relation: Any) -> Any:
            relation = relation.project(f"* EXCLUDE ({POSITION})").set_alias("job")
            if options.columns is None:
                return relation
            return step("--columns", relation.project, _with_quotes(options.columns, own_names))

        database.from_arrow(rows).project(typed).create_view("job")
        chosen = database.view("job")
        if options.where is not None:
            chosen = step("--where", chosen.filter, options.where)
        is_sorted = options.order_by is not None or rows.job.manifest.settings.get("group_prefixes")
        if is_sorted:
            keys = "" if options.order_by is None else f"{options.order_by}\n, "  # past a comment
            chosen = step("--order-by", chosen.order, keys + POSITION)
        chosen = chosen.limit(options.limit) if options.limit else chosen
        names = [own_names.get(name, name) for name in projected(chosen).columns]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f"--columns gives {twice[0]!r} twice; rename one with AS")
        if is_sorted:
            with explained(rows, options):
                positions = chosen.project(POSITION).to_arrow_table()[0].to_numpy()
            in_order = reordered(rows, positions, spill.with_name("rows"))
            chosen = database.from_arrow(in_order).project(typed)
        yield Selection(projected(chosen), names, rows.rows_at_once)


@contextmanager
def explained(rows: JobRows, options: ExportOptions) -> Iterator[None]:
    """Once rows flow, DuckDB's errors may come through Arrow, which keeps only their text."""
    import duckdb

    try:
        yield
    except (duckdb.Error, pa.ArrowException, OSError) as error:
        if rows.failure:
            raise rows.failure from None
        if isinstance(error, MemoryError) or str(error).startswith("Out of Memory"):
            raise MemoryError from None
        if getattr(error, "errno", None):
            raise
        if str(error).startswith("IO Error"):
            raise RunError(f"cannot write a temporary file: {_cause(error)}") from None
        given = " or ".join(f"{name} {own!r}" for name, own in options.expressions.items())
        raise UsageError(f"{given or 'cannot export'}: {_cause(error)}") from None


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, 2 * mark) + mark


def _cause(error: BaseException) -> str:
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
