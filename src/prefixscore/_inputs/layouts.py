"""The data files of an INPUT, which may be laid out as a saved dataset, or listed in a manifest."""

import json
import logging
import posixpath
from dataclasses import dataclass, field, replace

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.text import UTF_8, open_text
from prefixscore._inputs.locations import InputFile, Location, find_files
from prefixscore._inputs.splits import check_split, files_by_split

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    files: list[InputFile]
    is_split: bool = False
    """Whether the files are those of one split."""
    labels: dict[str, tuple[Location, int]] = field(default_factory=dict)
    """For each tar that a manifest lists, its labels and its number of samples."""


def find_layout(source: Location, output: Location | None, split: str | None) -> Layout:
    files = find_files(source, output)
    by_name = {posixpath.relpath(f.location.path, source.path): f for f in files}
    if "dataset_dict.json" in by_name:
        names = _read_json(source / "dataset_dict.json")["splits"]
        inner = find_layout(source / check_split(split, names, source), output, None)
        return replace(inner, is_split=True)
    if {"state.json", "dataset_info.json"} <= by_name.keys():  # its other files are caches
        listed = _read_json(source / "state.json")["_data_files"]
        return Layout([InputFile(source / entry["filename"]) for entry in listed])
    manifests = [file.location for file in files if file.location.path.endswith(".lst")]
    if manifests and (len(manifests) == len(files) or any(n.endswith(".tar") for n in by_name)):
        shards = [shard for manifest in manifests for shard in _listed_shards(manifest)]
        return Layout([InputFile(s[0]) for s in shards], labels={s[0].path: s[1:] for s in shards})

    splits = files_by_split(by_name, split)
    if split in splits or (len(splits) > 1 and (split or source.scheme == "hf")):
        return Layout([by_name[name] for name in splits[check_split(split, splits, source)]], True)
    if len(splits) > 1:
        _log.warning("Reading %s of %s as one; --split takes one.", " and ".join(splits), source)
    return Layout(files)


def _read_json(location: Location) -> dict:
    with open_text(location, UTF_8) as text:
        return json.load(text)


def _listed_shards(manifest: Location) -> list[tuple[Location, Location, int]]:
    with open_text(manifest, UTF_8) as text:
        lines = [(number, line.split()) for number, line in enumerate(text, 1) if line.strip()]
    for number, cells in lines:
        if len(cells) != 4 or not cells[2].isdecimal():
            raise UsageError(
                f"line {number} of {manifest} is not a tar's path, its labels' path, "
                "a number of samples and their seconds"
            )
    return [(_named(manifest, c[0]), _named(manifest, c[1]), int(c[2])) for _, c in lines]


def _named(manifest: Location, path: str) -> Location:
    """The path as it is written or, if the dataset has moved, by its last two parts."""
    folder = posixpath.dirname(manifest.path)
    tried = [posixpath.join(folder, path), posixpath.join(folder, *path.split("/")[-2:])]
    if manifest.is_local:
        tried.insert(1, posixpath.abspath(path))
    for place in tried:
        if (location := replace(manifest, path=posixpath.normpath(place))).info().is_file:
            return location
    raise UsageError(f"{manifest} lists {path}, which does not exist")
