"""`--group-prefixes`: the input is sorted by prompt into hidden files, which the job then reads.

A file is named after its content, and their list is written last. So a kill during the sort
leaves nothing that could be mistaken for the result, and the next sort gives the same order.
Each has a checksum, so damage costs only another sort.
"""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._batch.executor import Workers
from prefixscore._batch.sorting import KEY
from prefixscore._batch.store.manifest import Manifest
from prefixscore._batch.store.output import OutputFolder, temporary_name
from prefixscore._batch.store.totals import Totals
from prefixscore._errors import RunError, UsageError
from prefixscore._inputs.checksums import is_sealed, sealed
from prefixscore._inputs.columns import conform
from prefixscore._inputs.formats.parquet import ParquetShard
from prefixscore._inputs.formats.shard import BATCH_ROWS
from prefixscore._inputs.locations import InputFile
from prefixscore._inputs.scan import Inputs, RowReader, ScannedFile
from prefixscore._inputs.spread import Spread
from prefixscore._table.rows import read_rows

_LONGEST_KEY, _BYTES_IN_A_TABLE = 1 << 15, 32 << 20
_SAMPLED_ROWS, _FEWEST_SAMPLED_PARTS = 8192, 4
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Grouping:
    inputs: Inputs
    columns: list[str]
    """Those that make the prompt, in its order."""
    output: OutputFolder
    manifest: Manifest

    def rows(self, workers: Workers) -> Inputs:
        """The input in its sorted order. An earlier run's sort is used, if all of it is sound."""
        name = self._name()
        listing = self.output.read_json(name) or {}
        is_sound = is_sealed(listing) and listing.get("name") == name
        if not (files := is_sound and self._files(listing["runs"], workers)):
            runs = self._checked([r for t in workers.executor.sort(self) for r in t.to_pylist()])
            self.output.write(name, json.dumps(sealed({"name": name, "runs": runs})).encode())
            if not (files := self._files(runs, workers)):
                raise RunError(f"the sorted rows in {self.output.location} are gone or damaged")
        return Inputs(files, self.inputs.schema)

    def spans(self, most: int) -> list[range]:
        starts = self.inputs.starts
        groups = np.array_split(range(len(starts) - 1), min(most, len(starts) - 1))
        return [range(starts[files[0]], starts[files[-1] + 1]) for files in groups]

    def keyed(self, span: range) -> Iterator[pa.Table]:
        reader, tables, size = RowReader(self.inputs), [], 0
        for start in span[::BATCH_ROWS]:
            table = reader.read(range(start, stop := min(start + BATCH_ROWS, span.stop)))
            numbered = enumerate(_prompts(table, self.columns), start)
            keys = pa.array([f"{text}\1{row:016x}" for row, text in numbered], pa.large_string())
            tables.append(table.append_column(KEY, keys))
            if (size := size + tables[-1].nbytes) >= _BYTES_IN_A_TABLE or stop == span.stop:
                yield pa.concat_tables(tables).combine_chunks()
                tables, size = [], 0

    def store(self, run: pa.Table) -> pa.Table:
        first, last = run[KEY][0].as_py(), run[KEY][-1].as_py()
        # Ray drops the fields' metadata, which marks JSON text.
        fields = [field.with_type(run.field(field.name).type) for field in self.inputs.schema]
        rows = pa.table(run.select(self.inputs.schema.names).columns, schema=pa.schema(fields))
        rows, name = conform(rows, self.inputs.schema), self._name(first, last, len(run))
        self.output.write_table(name, self._identity, rows, row_group_size=4 * BATCH_ROWS)
        receipt = {"name": name, "rows": len(run), "decoded_bytes": rows.nbytes}
        return pa.Table.from_pylist([receipt | {"first": first, "last": last}])

    def _checked(self, receipts: list[dict[str, Any]]) -> list[dict[str, Any]]:
        runs = sorted(receipts, key=lambda run: run["first"])
        in_order = all(one["last"] < other["first"] for one, other in pairwise(runs))
        if not in_order or sum(run["rows"] for run in runs) != self.inputs.rows:
            raise RunError("the sort did not give each row once")
        return [{key: run[key] for key in ("name", "rows", "decoded_bytes")} for run in runs]

    def _files(self, runs: list[dict[str, Any]], spread: Spread) -> list[ScannedFile] | None:
        files = []
        for run in runs:
            if not (stamp := (location := self.output.location / run["name"]).stamp()):
                return None
            shard = ParquetShard(
                rows=run["rows"], schema=self.inputs.schema, decoded_bytes=run["decoded_bytes"]
            )
            files.append(ScannedFile(InputFile(location), shard, [(location, stamp)]))
        is_sound = partial(_is_sound, self.output, self._identity)
        size = sum(file.stamps[0][1][0] for file in files)
        return files if all(spread(is_sound, [run["name"] for run in runs], size)) else None

    def _name(self, *content: object) -> str:
        text = json.dumps([self._identity, *content])
        return temporary_name(hashlib.sha256(text.encode()).hexdigest()[:32])

    @cached_property
    def _identity(self) -> str:
        decides = [
            self.manifest.inputs,
            self.manifest.settings,
            self.manifest.columns,
            self.columns,
            self.manifest.rules,
        ]
        return hashlib.sha256(json.dumps(decides).encode()).hexdigest()


def _is_sound(output: OutputFolder, job: str, name: str) -> bool:
    with suppress(UsageError), output.open_table(name, job):
        return True
    return False


def grouping_hint(
    output: OutputFolder, manifest: Manifest, columns: list[str], totals: Totals, spread: Spread
) -> str | None:
    """Advice, if in a sample of the parts grouping would save a third of what was computed."""
    if manifest.parts < 2 or totals.method.mode != "shared":
        return None
    sample = partial(_characters_a_row, output, columns)
    [(apart, grouped)] = spread(sample, [manifest], output.size_of_parts())
    saved = (apart - grouped) / _CHARACTERS_A_TOKEN * (totals.rows - totals.resumed_rows)
    if 3 * (saved - totals.tokens["cached_tokens"]) <= totals.tokens["computed_tokens"]:
        return None
    return (
        "rows that start alike lie far apart; in a sample, --group-prefixes leaves "
        f"{grouped / apart:.0%} of the prompts' text to compute"
    )


def _characters_a_row(
    output: OutputFolder, columns: list[str], manifest: Manifest
) -> tuple[float, float]:
    """What a sample's prompts leave to compute: as the rows are, and if they were grouped."""
    count = max(_FEWEST_SAMPLED_PARTS, _SAMPLED_ROWS // manifest.rows_per_part)
    numbers = np.unique(np.linspace(0, manifest.parts - 1, count).astype(int))
    tables = (output.read_part(manifest, int(number)) for number in numbers)
    parts = [_prompts(table, columns) for table in tables if table is not None]
    texts, size = sorted(text for part in parts for text in part), manifest.rows_per_part
    apart = sum(map(_characters_in_trie, parts))
    grouped = sum(_characters_in_trie(texts[at : at + size]) for at in range(0, len(texts), size))
    return apart / max(len(texts), 1), grouped / max(len(texts), 1)


def _prompts(table: pa.Table, columns: list[str]) -> list[str]:
    """Text that starts alike where the rows' prompts do. NumPy, in Ray's sort, would drop NULs."""

    def text(cell: object) -> str:
        return cell if isinstance(cell, str) else json.dumps(cell, default=short)

    def short(value: object) -> str:
        return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)

    joined = ("\2".join(text(row.get(n)) for n in columns) for row in read_rows(table, columns))
    return [prompt[:_LONGEST_KEY].replace("\0", "\1") for prompt in joined]


def _characters_in_trie(texts: list[str]) -> int:
    pairs = pairwise(["", *sorted(texts)])
    return sum(len(text) - _in_common(before, text) for before, text in pairs)


def _in_common(one: str, other: str) -> int:
    """By halving, since Python compares whole texts far faster than single characters."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect_left(lengths, True, key=lambda length: one[:length] != other[:length])
