"""What a job comes to: as figures, as `_summary.json`, and as lines to read."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import SUCCESS, SUMMARY, OutputFolder
from prefixscore._batch.store.totals import Totals
from prefixscore._engine.trie.fans import Method
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.checksums import is_sealed, sealed
from prefixscore._labels.gold_task import GOLD_OPTIONS
from prefixscore._table.task import Task

FORMAT_VERSION = 2
"""Version 1 has no `job`, `checksum` or `gold_labels`."""
EARLIER_RULES = "Rules", "another release scored these rows; --overwrite scores them by today's"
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
    gold = {name: getattr(task, name, None) for name in GOLD_OPTIONS}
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


def read_summary(output: OutputFolder, manifest: Manifest) -> dict[str, Any]:
    """A finished job's `_summary.json`. It is empty for a job of a format that had none."""
    if manifest.format_version < _FIRST_MANIFEST_WITH_ONE and SUMMARY not in output.names():
        return {}
    stored, file = output.read_json(SUMMARY) or {}, output.location / SUMMARY
    version = stored.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UsageError(f"{file} has format version {version}; a newer prefixscore wrote it")
    if version == 1 and not manifest.has_checksums:
        is_sound = all(isinstance(stored.get(name), str | None) for name in GOLD_OPTIONS)
    else:
        is_sound = is_sealed(stored) and stored.get("job") == manifest.job_id
    if not is_sound:
        raise UsageError(
            f"{file} is missing, damaged or another job's; run the job's command again"
        )
    return stored


def store_summary(
    output: OutputFolder, manifest: Manifest, task: Task[Any], totals: Totals
) -> None:
    """A finished job's file stays as it is, unless it is damaged or this run has other gold."""
    document = json.loads(as_json(summary_document(task, totals))) | {"job": manifest.job_id}
    data = as_json(sealed(document)).encode()
    if SUCCESS not in output.names():
        output.write(SUMMARY, data)
        return
    with suppress(UsageError):
        stored = read_summary(output, manifest)
        then, now = ([one.get(name) for name in GOLD_OPTIONS] for one in (stored, document))
        if then == now or all(value in (None, "auto") for value in now):
            return
    with suppress(RunError):  # a folder that is read-only still reports
        output.write(SUMMARY, data)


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
    if not totals.by_current_rules:
        lines.append(EARLIER_RULES)
    if totals.method.mode and totals.dtype != "float32":
        lines.append(("Dtype", totals.dtype))
    if totals.method.mode and (computed := totals.tokens["computed_tokens"]):
        paths, cached = totals.tokens["path_tokens"], totals.tokens["cached_tokens"]
        saved = f"{computed:,} computed ({paths / computed:.1f} times fewer)"
        lines.append(("Tokens", f"{paths:,} in paths, {saved}, {cached:,} from the cache"))
    if images := totals.tokens["encoded_images"]:
        lines.append(("Images", f"{images:,} encoded"))
    return [*lines, ("Hint", totals.hint)] if totals.hint else lines
