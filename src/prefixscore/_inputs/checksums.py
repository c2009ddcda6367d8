"""Checksums that a file carries inside itself, so that it and they are written in one step."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_JSON_KEY, _PARQUET_KEY = "checksum", b"prefixscore.sha256"
_BLANK = b"0" * 64


def sealed(document: Mapping[str, Any]) -> dict[str, Any]:
    """A JSON object with the SHA-256 of its other entries, which outlasts a change of layout."""
    content = json.loads(json.dumps({k: v for k, v in document.items() if k != _JSON_KEY}))
    digest = hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
    return content | {_JSON_KEY: digest}


def is_sealed(document: Mapping[str, Any]) -> bool:
    return document.get(_JSON_KEY) == sealed(document)[_JSON_KEY]


def sealed_parquet(table: pa.Table, metadata: Mapping[str, str], **options: Any) -> bytearray:
    """A file whose footer has the SHA-256 of all its bytes, taken with zeros in that place.

    Parquet's own checksums leave out the pages' headers and the footer.
    """
    sink, schema = pa.BufferOutputStream(), table.schema.remove_metadata()
    with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table, **options)
        writer.add_key_value_metadata({**metadata, _PARQUET_KEY.decode(): _BLANK.decode()})
    data = bytearray(sink.getvalue())
    at = data.index(_BLANK, data.rindex(_PARQUET_KEY))
    data[at : at + len(_BLANK)] = hashlib.sha256(data).hexdigest().encode()
    return data


def is_sealed_parquet(data: bytes, footer: Mapping[bytes, bytes]) -> bool:
    if not (stated := footer.get(_PARQUET_KEY)):
        return False
    at, view = data.rfind(stated), memoryview(data)
    digest = hashlib.sha256(view[:at])
    digest.update(_BLANK)
    digest.update(view[at + len(stated) :])
    return digest.hexdigest().encode() == stated
