"""OmniVoice's shards: a tar of `KEY.npy` audio tokens, and JSON Lines whose `id` is that key."""

import io
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from prefixscore._inputs.columns import as_field
from prefixscore._inputs.formats.json_rows import parse_record
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.formats.text import UTF_8, batched, open_text
from prefixscore._inputs.locations import Location
from prefixscore._table.rows import READ_ERROR

_SCHEMA = pa.schema(
    [
        ("id", pa.string()),
        ("audio_tokens", pa.list_(pa.list_(pa.int64()))),
        as_field("label", None),
    ]
)
_MEMBER = re.compile(r"((?:.*/)?[^./]+)\.([^/]*)")


@dataclass(frozen=True, kw_only=True)
class TarShard(Shard):
    labels: Location

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        with open_text(self.labels, UTF_8) as lines:
            records = (parse_record("", line) for line in lines)
            labels = {str(record["id"]): record for record in records if "id" in record}
        for batch in batched(_samples(location), start):
            rows = [self._row(key, data, labels.get(key)) for key, data in batch]
            yield self.table([row.get(key) for row in rows] for key in [*_SCHEMA.names, READ_ERROR])

    def _row(self, key: str, data: bytes | None, label: Any) -> dict[str, Any]:
        row = {"id": key, "label": label}
        if label is None:
            return row | {READ_ERROR: f"no label: {self.labels} has no line with the id {key!r}"}
        if data is None:
            return row | {
                READ_ERROR: f"no audio tokens: {key} has no .npy file; extract them first"
            }
        try:
            tokens = np.load(io.BytesIO(data), allow_pickle=False)
            if tokens.ndim != 2 or tokens.dtype.kind not in "iu":
                raise ValueError(f"it holds {tokens.dtype} in the shape {tokens.shape}")
        except (ValueError, EOFError) as error:
            return row | {READ_ERROR: f"bad audio_tokens: {key}.npy: {error}"}
        return row | {"audio_tokens": list(tokens.astype(np.int64))}


def scan_tar(location: Location, wanted: Wanted, labels: Location, listed: int) -> Shard:
    sizes = [len(data or b"") for _, data in _samples(location)]
    if len(sizes) != listed:
        raise ValueError(f"it holds {len(sizes)} samples, but its manifest says {listed}")
    return TarShard(rows=len(sizes), schema=_SCHEMA, decoded_bytes=4 * sum(sizes), labels=labels)


def _samples(location: Location) -> Iterator[tuple[str, bytes | None]]:
    """Each key, and its .npy file. The files of one key are neighbours."""
    key = data = None
    with location.open() as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if not (member.isfile() and (name := _MEMBER.fullmatch(member.name))):
                continue
            if key not in (None, name[1]):
                yield key, data
                data = None
            key = name[1]
            if name[2] == "npy" and (file := tar.extractfile(member)):
                data = file.read()
    if key is not None:
        yield key, data
