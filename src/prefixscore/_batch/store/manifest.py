"""What a job is: everything that must stay the same for its parts to belong together."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from types import GenericAlias
from typing import Any, get_origin, get_type_hints

from prefixscore._errors import UsageError
from prefixscore._inputs.checksums import is_sealed, sealed
from prefixscore._options import flag
from prefixscore._text.escapes import expand_escapes

FORMAT_VERSION = 4
"""Before 4, no file has a checksum and there are no `rules`. Before 3 there is no `began` and no
summary, and every input is hashed whole. Version 1 has no `kernel` and no `encoding`."""
RULES = 2
"""Raise this with any change to what a row's results are. No job is finished under other rules."""
_TYPED = "template", "baseline", "candidate"
_FROM_FILES = {"candidates": "candidates_file", "questions": "questions_file"}


@dataclass(frozen=True)
class Manifest:
    task: str
    model: str
    revision: str
    adapter: str | None
    adapter_revision: str | None
    dtype: str
    """It is "half" only until the first actor has loaded the model, so before any part."""
    settings: dict[str, Any]
    inputs: list[dict[str, Any]]
    """Each file's `path`, `rows`, `sha256` and, for text, `encoding`, in order. Under --sample,
    `rows` are those drawn, `sample` is their digest, and `first_row` is where the file starts."""
    columns: dict[str, str]
    rows_per_part: int
    mode: str | None = None
    mode_reason: str | None = None
    kernel: str | None = None
    began: str | None = None
    """The local time that chat templates print."""
    baseline: list[list[float]] = field(default_factory=list)
    """Of `--baseline sample`: for each question, each label's mean log-probability."""
    format_version: int = FORMAT_VERSION
    rules: int = RULES

    @property
    def is_current(self) -> bool:
        """Whether this release would write the same parts."""
        return (self.format_version, self.rules) == (FORMAT_VERSION, RULES)

    @property
    def has_checksums(self) -> bool:
        return self.format_version >= 4

    @cached_property
    def task_settings(self) -> dict[str, Any]:
        r"""As a task takes them. Before format 4, templates were stored as typed, with `\n`."""
        typed = filter(self.settings.get, _TYPED if self.format_version < 4 else ())
        return self.settings | {name: _expanded(self.settings[name]) for name in typed}

    @cached_property
    def rows(self) -> int:
        return sum(file["rows"] for file in self.inputs)

    @property
    def parts(self) -> int:
        return -(-self.rows // self.rows_per_part)

    def rows_of(self, part: int) -> range:
        return range(part * self.rows_per_part, min((part + 1) * self.rows_per_part, self.rows))

    def origin_of(self, row: int) -> tuple[str, int]:
        """The input that holds a row, and the row's number there."""
        for file in self.inputs:
            if row < file["rows"]:
                break
            row -= file["rows"]
        return file["path"], row

    @cached_property
    def job_id(self) -> str:
        """Stamped on each part, so that a late write by a dead job is never taken for ours."""
        identity: list[Any] = [self.task, self.revision, self.adapter_revision, self.dtype]
        identity += [self.settings, self.inputs, self.rows_per_part]
        if self.format_version > 1:
            identity.append(self.format_version)
        if self.began:
            identity.append(self.began[:10])
        if self.rules:
            identity.append(self.rules)
        if self.baseline:
            identity.append(self.baseline)
        text = json.dumps(identity, sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:32]

    def to_json(self) -> bytes:
        fields = {"format_version": self.format_version, **asdict(self)}
        return json.dumps(sealed(fields), indent=1).encode()

    @staticmethod
    def from_json(data: bytes, where: str) -> "Manifest":
        try:
            fields = json.loads(data)
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                return Manifest._checked(fields)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise UsageError(
                f"{where} is damaged, or is not prefixscore's; restore it, or run the job into "
                "a new folder"
            ) from error
        raise UsageError(f"{where} has format version {version}; a newer prefixscore wrote it")

    @staticmethod
    def _checked(fields: dict[str, Any]) -> "Manifest":
        entries: dict[str, Any] = {"rules": 0} | fields
        entries.pop("checksum", None)
        manifest = Manifest(**entries)
        if (manifest.has_checksums or "checksum" in fields) and not is_sealed(fields):
            raise ValueError("its checksum does not match")
        if not (_has_its_types(manifest) and manifest.rows_per_part > 0 and manifest.rows > 0):
            raise ValueError("its entries make no sense")
        return manifest


def differences(stored: Manifest, asked: Manifest) -> Iterator[str]:
    """Why `asked` cannot resume `stored`. A dtype that leaves a choice adopts the stored one."""
    if stored.task != asked.task:
        yield _changed("the command", stored.task, asked.task)
        return
    if stored.revision != asked.revision:
        same_name = stored.model == asked.model
        yield (
            _changed("the model's revision", stored.revision, asked.revision)
            if same_name
            else _changed("the model", stored.model, asked.model)
        )
    if stored.adapter_revision != asked.adapter_revision:
        yield _changed("the adapter's revision", stored.adapter_revision, asked.adapter_revision)
    is_half = stored.dtype in ("float16", "bfloat16")
    if asked.dtype not in ("auto", stored.dtype, *["half"] * is_half):
        yield _changed("--dtype", stored.dtype, asked.dtype)
    settings = stored.settings
    if (drawn := asked.settings.get("examples")) and settings.get("examples") not in (None, drawn):
        yield "--examples gives another draw"
        settings = settings | {"examples": drawn}  # too long to quote
    yield from _changes(settings, asked.settings, lambda n: flag(_FROM_FILES.get(n, n)))
    before, now = ({file["path"]: file for file in m.inputs} for m in (stored, asked))
    for path in sorted(before.keys() | now.keys()):
        if path not in before or path not in now:
            yield f"the input {path} {'is new' if path in now else 'is gone'}"
        elif before[path]["sha256"] != now[path]["sha256"]:
            joined = ", or a file that is read with it," * ("files" in now[path])
            yield f"the input {path}{joined} has changed"
        else:
            for key, stored_value in before[path].items():
                if stored_value != now[path].get(key):
                    yield _changed(f"the {key} of {path}", stored_value, now[path].get(key))
    if all(file.items() <= now.get(path, {}).items() for path, file in before.items()):
        yield from _changes(stored.columns, asked.columns, "the column {}".format)


def _changes(before: dict, now: dict, called: Callable[[str], str]) -> Iterator[str]:
    for name in sorted(before.keys() | now.keys()):
        if before.get(name) != now.get(name):
            yield _changed(called(name), before.get(name), now.get(name))


def _expanded(setting: Any) -> Any:
    if isinstance(setting, list):
        return list(map(_expanded, setting))
    return expand_escapes(setting) if isinstance(setting, str) else setting


def _has_its_types(manifest: Manifest) -> bool:
    hints = get_type_hints(Manifest)
    kinds = {
        name: get_origin(hint) if isinstance(hint, GenericAlias) else hint
        for name, hint in hints.items()
    }
    return all(isinstance(getattr(manifest, name), kind) for name, kind in kinds.items()) and all(
        isinstance(file[name], kind)
        for file in manifest.inputs
        for name, kind in (("path", str), ("rows", int), ("sha256", str))
    )


def _changed(what: str, before: object, now: object) -> str:
    return f"{what} was {before!r:.80} and is now {now!r:.80}"
