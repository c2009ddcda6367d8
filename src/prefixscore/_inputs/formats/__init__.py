"""Input formats. Each scans a file once, and can then stream its rows from any of them on."""

from collections.abc import Callable
from pathlib import PurePosixPath

from prefixscore._inputs.formats.arrow import scan_arrow
from prefixscore._inputs.formats.delimited import scan_delimited
from prefixscore._inputs.formats.json_rows import scan_json
from prefixscore._inputs.formats.parquet import scan_parquet
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.locations import COMPRESSIONS, Location

Scan = Callable[[Location, Wanted], Shard]

FORMATS = "Parquet, Arrow, JSON Lines, JSON, CSV or TSV"
_BY_SUFFIX: dict[str, Scan] = {
    **dict.fromkeys([".parquet", ".pq"], scan_parquet),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], scan_arrow),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], scan_json),
    **dict.fromkeys([".csv", ".tsv"], scan_delimited),
}


def scanner_for(location: Location) -> Scan | None:
    path = PurePosixPath(location.path.lower())
    suffix = path.with_suffix("").suffix if path.suffix in COMPRESSIONS else path.suffix
    if suffix in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with location.fs.open_input_stream(location.path, compression=None) as stream:
        return scan_parquet if stream.read(4) == b"PAR1" else None  # Hive gives no suffix
