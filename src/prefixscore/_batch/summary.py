"""What a job comes to: as figures, as `_summary.json`, and as lines to read."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefixscore._batch.manifest import Manifest
from prefixscore._batch.output import SUCCESS, SUMMARY, OutputFolder
from prefixscore._batch.totals import Totals
from prefixscore._engine.paths import Method
from prefixscore._errors import RunError
from prefixscore._table.task import Task

FORMAT_VERSION = 1
_FIRST_MANIFEST_WITH_ONE = 3

Line = tuple[str, str]


@dataclass(frozen=True, kw_only=True)
class Summary:
    """What a job came to. As text, it is what the command line prints."""

    rows: int
    """All of them, with those that failed."""
    failed: int
    metrics: dict[str, float]
    failures: dict[str, int]
    """Failed rows by cause."""
    warnings: dict[str, int]
    _lines: list[Line] = field(repr=False, compare=False)

    def __str__(self) -> str:
        return aligned(self._lines)


def summary_of(task: Task[Any], totals: Totals, last_lines: Iterable[Line] = ()) -> Summary:
    lines = [*result_lines(task, totals), *_work_lines(totals), *last_lines]
    return Summary(**_figures(task, totals), _lines=lines)


def summary_document(task: Task[Any], totals: Totals) -> dict[str, Any]:
    gold = {name: getattr(task, name, None) for name in ("gold_column", "gold_format")}
    return {"format_version": FORMAT_VERSION, **_figures(task, totals), **gold}


def as_json(document: Any) -> str:
    """JSON has no infinity, so a perplexity that overflows is null."""

    def finite(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: finite(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return list(map(finite, value))
        return None if isinstance(value, float) and not math.isfinite(value) else value

    return json.dumps(finite(document), indent=1)


def store_summary(
    output: OutputFolder, manifest: Manifest, task: Task[Any], totals: Totals
) -> None:
    """A finished job's file stays as it is, unless this run judges it by other gold."""
    if manifest.format_version < _FIRST_MANIFEST_WITH_ONE:
        return
    document = summary_document(task, totals)
    if SUCCESS not in output.names():
        output.write(SUMMARY, as_json(document).encode())
        return
    stored = output.read_json(SUMMARY) or {}
    then, now = ([one.get("gold_column"), one.get("gold_format")] for one in (stored, document))
    if not stored or (then != now and now not in ([None, "auto"], [None, None])):
        with suppress(RunError):  # a folder that is read-only still reports
            output.write(SUMMARY, as_json(document).encode())


def result_lines(task: Task[Any], totals: Totals) -> list[Line]:
    failed = totals.failures.total()
    rows = f"{totals.rows - failed:,} done, {failed:,} failed"
    if totals.resumed_rows:
        rows += f" ({totals.resumed_rows:,} of these in an earlier run)"
    lines = [("Rows", rows)]
    for cause, count in totals.failures.most_common():
        lines.append(("Failed", f"{count:,} {cause}, such as {totals.examples[cause]}"))
    lines += [("Warning", f"{count:,} {cause}") for cause, count in totals.warnings.most_common()]
    return [*lines, *task.report(totals.tally)]


def method_lines(method: Method) -> list[Line]:
    eager = method.eager_reason
    texts = {
        "Mode": method.mode and f"{method.mode}: {method.reason}",
        "Kernel": method.kernel,
        "Compiled": "yes" if method.compiled else eager and f"no, since {eager}",
        "Warning": method.fallback,
    }
    return [(label, text) for label, text in texts.items() if text]


def aligned(lines: Iterable[Line]) -> str:
    lines = list(lines)
    width = max((len(label) for label, _ in lines), default=0)
    return "\n".join(f"{label:<{width}}  {text}" for label, text in lines)


def _figures(task: Task[Any], totals: Totals) -> dict[str, Any]:
    return {
        "rows": totals.rows,
        "failed": totals.failures.total(),
        "metrics": task.metrics(totals.tally),
        "failures": dict(sorted(totals.failures.items())),
        "warnings": dict(sorted(totals.warnings.items())),
    }


def _work_lines(totals: Totals) -> list[Line]:
    lines = method_lines(totals.method)
    if totals.method.mode and totals.dtype != "float32":
        lines.append(("Dtype", totals.dtype))
    if totals.method.mode and (computed := totals.tokens["computed_tokens"]):
        paths, cached = totals.tokens["path_tokens"], totals.tokens["cached_tokens"]
        saved = f"{computed:,} computed ({paths / computed:.1f} times fewer)"
        lines.append(("Tokens", f"{paths:,} in paths, {saved}, {cached:,} from the cache"))
    return [*lines, ("Hint", totals.hint)] if totals.hint else lines
