"""Input formats. Each scans a file once, and can then stream its rows from any of them on."""

import posixpath
import re
from collections.abc import Callable

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.arrow import scan_arrow
from prefixscore._inputs.formats.delimited import scan_delimited
from prefixscore._inputs.formats.json_rows import scan_json
from prefixscore._inputs.formats.parquet import scan_parquet
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.locations import Location

Scan = Callable[[Location, Wanted], Shard]

FORMATS = "Parquet, Arrow, JSON Lines, JSON, CSV or TSV"
ANY_TEXT = {"", ".txt", ".text", ".dat"}
"""Suffixes that tables have, but so do notes and lists of labels."""
_BY_SUFFIX: dict[str, Scan] = {
    **dict.fromkeys([".parquet", ".pq"], scan_parquet),
    **dict.fromkeys([".arrow", ".arrows", ".feather", ".ipc"], scan_arrow),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], scan_json),
    **dict.fromkeys([".csv", ".tsv", ".tab", ".psv"], scan_delimited),
}
_NOT_DATA = re.compile(
    r"""(readme|licen[cs]e|notice|changelog|citation)(\.txt)?|dataset_infos?\.json
    |.*\.(md|rst|pdf|docx?|html?|tex|bib|cff|log|lock|crc|md5|sha\d+
         |py|pyc|ipynb|r|sh|sql|js|jinja|ya?ml|toml|ini|cfg
         |png|jpe?g|gif|webp|bmp|tiff?|svg|wav|flac|mp3|ogg|opus|m4a|mp4|webm)""",
    re.VERBOSE | re.IGNORECASE,
)
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(\[\s*)?\{\s*"')


def may_be_data(location: Location) -> bool:
    """Documents, code and media are not. Anything else in an input folder must be read."""
    return not _NOT_DATA.fullmatch(posixpath.basename(location.path))


def scanner_for(location: Location) -> Scan:
    if location.suffix in _BY_SUFFIX:
        return _BY_SUFFIX[location.suffix]
    with location.open() as stream:
        start = stream.read(256)
    if start.startswith(b"PAR1"):  # Hive gives no suffix
        return scan_parquet
    if start.startswith(b"ARROW1"):
        return scan_arrow
    if location.suffix in ANY_TEXT:
        return scan_json if _JSON_START.match(start.replace(b"\0", b"")) else scan_delimited
    raise UsageError(
        f"cannot read {location}: it is not {FORMATS}. Save it as one of those, or leave it out "
        "with a glob such as 'FOLDER/*.csv'"
    )
