"""Input formats. Each scans a file once, and can then stream its rows from any of them on."""

import posixpath
import re
from collections.abc import Callable

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.arrow import scan_arrow
from prefixscore._inputs.formats.delimited import scan_delimited
from prefixscore._inputs.formats.json_rows import scan_json
from prefixscore._inputs.formats.parquet import scan_parquet
from prefixscore._inputs.formats.plain import scan_plain, scan_table_or_document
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
_PLAIN = ("text", "lines")
_WRITING = re.compile(
    r".*\.(md|rst|html?|tex|bib|cff|log|py|ipynb|r|sh|sql|js|jinja|ya?ml|toml|ini|cfg)",
    re.IGNORECASE,
)
_NEVER_DATA = re.compile(
    r"""(readme|licen[cs]e|notice|changelog|citation)(\.(txt|md|rst|cff))?|dataset_infos?\.json
    |.*\.(pdf|docx?|lock|crc|md5|sha\d+|pyc
         |png|jpe?g|gif|webp|bmp|tiff?|svg|wav|flac|mp3|ogg|opus|m4a|mp4|webm)""",
    re.VERBOSE | re.IGNORECASE,
)
_JSON_START = re.compile(rb'(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\s*(\[\s*)?\{\s*"')


def may_be_data(location: Location, named: str | None) -> bool:
    """Media are not, nor are documents and code unless the format that is `named` is plain text.

    Anything else in an input folder must be read.
    """
    name = posixpath.basename(location.path)
    return not (_NEVER_DATA.fullmatch(name) or (named not in _PLAIN and _WRITING.fullmatch(name)))


def scanner_for(location: Location, wanted: Wanted) -> Scan:
    if wanted.format:
        return scan_plain if wanted.format in _PLAIN else _BY_SUFFIX[f".{wanted.format}"]
    if location.suffix in _BY_SUFFIX:
        return _BY_SUFFIX[location.suffix]
    with location.open() as stream:
        start = stream.read(256)
    if start.startswith(b"PAR1"):  # Hive gives no suffix
        return scan_parquet
    if start.startswith(b"ARROW1"):
        return scan_arrow
    if location.suffix in ANY_TEXT:
        if _JSON_START.match(start.replace(b"\0", b"")):
            return scan_json
        return scan_table_or_document if wanted.whole_files else scan_delimited
    raise UsageError(
        f"cannot read {location}: it is not {FORMATS}. Name its format with --format, save it as "
        "one of those, or leave it out with a glob such as 'FOLDER/*.csv'"
    )
