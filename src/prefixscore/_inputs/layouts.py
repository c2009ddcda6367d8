"""The data files of an INPUT, which may be laid out as a saved dataset, or listed in a manifest."""

import json
import logging
import posixpath
from dataclasses import dataclass, field, replace
from functools import cached_property

from prefixscore._errors import UsageError
from prefixscore._inputs.formats import Scan, may_be_data
from prefixscore._inputs.formats.text import UTF_8, open_text
from prefixscore._inputs.locations import InputFile, Location, find_files
from prefixscore._inputs.splits import ALL, chosen_splits, files_by_split

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    files: list[InputFile]
    is_split: bool = False
    """Whether the files are those of one split."""
    labels: dict[str, tuple[Location, int]] = field(default_factory=dict)
    """For each tar that a manifest lists, its labels and its number of samples."""
    joined: tuple[Scan, list[Location]] | None = None
    """If its one file stands for several that are read together: their scan, and those files."""

    @cached_property
    def suffixes(self) -> set[str]:
        return {file.location.suffix for file in self.files}

    @property
    def may_be_documents(self) -> bool:
        """Beside files of other kinds, a text file is more likely a note about them."""
        return len(self.files) == 1 or self.suffixes <= {".txt", ".text"}


def find_layout(
    source: Location, output: Location | None, split: str | None, named_format: str | None = None
) -> Layout:
    files = find_files(source, output)
    by_name = {posixpath.relpath(f.location.path, source.path): f for f in files}
    if "dataset_dict.json" in by_name:
        names = chosen_splits(split, _read_json(source / "dataset_dict.json")["splits"], source)
        inner = [find_layout(source / name, output, None) for name in names]
        return Layout([file for layout in inner for file in layout.files], True)
    if {"state.json", "dataset_info.json"} <= by_name.keys():  # its other files are caches
        listed = _read_json(source / "state.json")["_data_files"]
        return Layout([InputFile(source / entry["filename"]) for entry in listed])
    if "." not in by_name:  # INPUT is not itself a file
        skipped = [n for n, file in by_name.items() if not may_be_data(file.location, named_format)]
        if others := list(map(by_name.pop, skipped)):
            more = f" and {len(others) - 1} more" if others[1:] else ""
            _log.warning("Skipping %s%s: documents, code or media.", others[0].location, more)
    manifests = {name: f for name, f in by_name.items() if f.location.path.endswith(".lst")}
    has_tars = manifests == by_name or any(name.endswith(".tar") for name in by_name)
    if manifests and has_tars and not named_format:
        chosen = _of_split(manifests, split, source)
        shards = [shard for file in chosen.files for shard in _listed_shards(file.location)]
        labels = {shard[0].path: shard[1:] for shard in shards}
        return replace(chosen, files=[InputFile(shard[0]) for shard in shards], labels=labels)
    return _of_split(by_name, split, source)


def _of_split(by_name: dict[str, InputFile], split: str | None, source: Location) -> Layout:
    splits = files_by_split(by_name, split)
    if split == ALL or (split not in splits and len(splits) < 2):
        return Layout(list(by_name.values()))
    [chosen] = chosen_splits(split, splits, source)
    return Layout([by_name[name] for name in splits[chosen]], True)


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
