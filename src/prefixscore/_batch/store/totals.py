"""What a job did, added up part by part."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefixscore._engine.trie.fans import Method
from prefixscore._labels.counts import drop_large_views
from prefixscore._table.task import Task


@dataclass
class Totals:
    rows: int = 0
    failures: Counter[str] = field(default_factory=Counter)
    """Failed rows by cause."""
    examples: dict[str, str] = field(default_factory=dict)
    """For each cause, one row that had it."""
    warnings: Counter[str] = field(default_factory=Counter)
    tally: Counter[str] = field(default_factory=Counter)
    """The task's own sums."""
    tokens: Counter[str] = field(default_factory=Counter)
    """The engine's stats, for this run alone."""
    method: Method = field(default_factory=Method)
    dtype: str = "float32"
    notes: list[str] = field(default_factory=list)
    """What was amiss when the model loaded."""
    hint: str | None = None
    resumed_rows: int = 0
    by_current_rules: bool = True
    started: float = float("inf")
    """When the first part of this run reached a loaded model, in seconds since the epoch."""

    def add(self, other: "Totals") -> None:
        self.rows += other.rows
        for name in ("failures", "warnings", "tally", "tokens"):
            getattr(self, name).update(getattr(other, name))
        drop_large_views(self.tally)
        self.examples = other.examples | self.examples
        self.notes += [note for note in other.notes if note not in self.notes]
        self.started = min(self.started, other.started)
        # Among actors that differ, one that fell back is the one to hear of.
        if other.method.mode and not self.method.fallback:
            self.method = other.method


def totals_of(task: Task[Any], table: pa.Table) -> Totals:
    """Those of one output table."""
    names = [task.column_prefix + name for name in ("error", "source_file", "source_row")]
    failed = table[names[0]].is_valid()
    totals = Totals(len(table), tally=task.tally(table.filter(pc.invert(failed))))
    for error, file, row in zip(
        *table.select(names).filter(failed).to_pydict().values(), strict=True
    ):
        totals.failures[_cause(error)] += 1
        totals.examples.setdefault(
            _cause(error), f"row {row} of {file}{error.removeprefix(_cause(error))}"
        )
    warnings = pc.list_flatten(table[task.column_prefix + "warnings"])
    totals.warnings.update(map(_cause, warnings.to_pylist()))
    return totals


def _cause(message: str) -> str:
    return message.partition(":")[0]
