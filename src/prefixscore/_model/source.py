"""Where a model's files are, and which exact version they hold."""

import hashlib
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prefixscore._errors import UsageError, first_line

_MODEL_FILES = {".json", ".safetensors", ".bin", ".model", ".txt", ".jinja", ".py", ".tiktoken"}
ADAPTER_CONFIG = "adapter_config.json"
_MARKER_FILES = ("config.json", ADAPTER_CONFIG, "tokenizer_config.json")


class UnreachableError(UsageError):
    """The Hub gave no answer at all, so it is not known whether a file exists."""


@dataclass(frozen=True)
class Source:
    """A folder by its absolute path, or a Hub repository pinned to one commit."""

    name: str
    commit: str | None
    gguf: str | None = None
    """The one file in it that holds the whole model."""

    def __str__(self) -> str:
        return f"{self.name}/{self.gguf}" if self.gguf else self.name

    def file(self, filename: str) -> Path | None:
        """The local path of one of its files, downloaded if need be; None if it has none."""
        if self.gguf and filename != self.gguf:
            return None
        if self.commit is None:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import try_to_load_from_cache

        # The cache also remembers which files a commit does not have.
        if (cached := try_to_load_from_cache(self.name, filename, revision=self.commit)) is None:
            return _download(self.name, filename, self.commit)
        return Path(cached) if isinstance(cached, str) else None

    @property
    def gguf_path(self) -> Path | None:
        return self.file(self.gguf) if self.gguf else None

    def read_json(self, filename: str) -> Any:
        """An empty object if it has no such file."""
        return json.loads(path.read_bytes()) if (path := self.file(filename)) else {}

    def tensor_names(self, filename: str) -> Collection[str] | None:
        """What a file of weights holds, or None if it has no such file.

        Of a safetensors file on the Hub, only the header is fetched.
        """
        from huggingface_hub import HfApi, try_to_load_from_cache
        from transformers.modeling_utils import load_state_dict

        name, commit = self.name, self.commit
        is_remote = commit and not try_to_load_from_cache(name, filename, revision=commit)
        if is_remote and filename.endswith(".safetensors") and not self.gguf:
            with suppress(Exception):  # the download will name any cause
                header = HfApi().parse_safetensors_file_metadata(name, filename, revision=commit)
                return header.tensors
        path = self.file(filename)
        return load_state_dict(str(path), map_location="meta") if path else None

    def fingerprint(self) -> str:
        """The commit, or for a folder a digest of its files."""
        if self.commit:
            return f"{self.commit}/{self.gguf}" if self.gguf else self.commit
        digest, folder = hashlib.sha256(), Path(self.name)
        own = (path for path in folder.iterdir() if path.suffix in _MODEL_FILES and path.is_file())
        for path in [folder / self.gguf] if self.gguf else sorted(own):
            with path.open("rb") as file:
                digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"


def locate(name: str, revision: str | None = None, gguf: str | None = None) -> Source:
    folder = Path(name).expanduser()
    is_path = folder.is_file() or name.count("/") != 1  # or else it may be a repository
    if folder.suffix.lower() == ".gguf" and is_path and not (gguf or folder.is_dir()):
        return locate(str(folder.absolute().parent), revision, folder.name)
    if name and folder.is_dir():
        if revision:
            raise UsageError(f"a revision is for models on the Hub, but {name} is a folder")
        if gguf and not (folder / gguf).is_file():
            raise UsageError(f"cannot load the model {str(folder / gguf)!r}: there is no such file")
        return Source(str(folder.resolve()), None, gguf)
    if folder.exists() or name.startswith((".", "/", "~")):
        raise UsageError(f"cannot load the model {name!r}: there is no such folder")
    for marker in [gguf] if gguf else _MARKER_FILES:
        if path := _download(name, marker, revision):
            # The Hub's cache names snapshots by commit.
            return Source(name, path.parents[marker.count("/")].name, gguf)
    at = f" at revision {revision!r}" if revision else ""
    if gguf:
        raise UsageError(f"cannot load the model {name!r}{at}: the Hub gave no {gguf} for it")
    raise UsageError(
        f"cannot load the model {name!r}{at}: it is not a folder, and neither the Hugging Face "
        "Hub nor its local cache gave a model of that name. A repository of GGUF files needs "
        "--gguf-file"
    )


def base_and_adapter(model: Source, adapter: Source | None) -> tuple[Source, Source | None]:
    """An adapter that is given as the model brings the base model that it names."""
    if not (adapter or model.file("config.json")):
        settings = model.read_json(ADAPTER_CONFIG)
        if base := settings.get("base_model_name_or_path"):
            model, adapter = locate(base, on_hub(base, settings.get("revision"))), model
    if adapter and model.file(ADAPTER_CONFIG):
        raise UsageError(
            f"{model.name} is itself an adapter, so {adapter.name} cannot go on top of it. "
            "Merge it into its base model first, with PEFT's merge_and_unload"
        )
    return model, adapter


def on_hub(name: str, revision: str | None) -> str | None:
    """The revision, unless `name` is a path: other libraries ignore it there."""
    return None if Path(name).expanduser().exists() else revision


def _download(name: str, filename: str, revision: str | None) -> Path | None:
    """None only if the Hub says that there is no such file, or offline mode has not got it."""
    from huggingface_hub import errors, hf_hub_download, is_offline_mode

    absent = errors.RemoteEntryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError
    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except errors.GatedRepoError as error:
        raise UsageError(f"the model {name!r} is gated: ask for access and set HF_TOKEN") from error
    except (*absent, errors.RepositoryNotFoundError):
        return None
    except OSError as error:
        cause = error.__cause__ or error
        failure = f"cannot fetch {filename} of {name!r}: {first_line(cause)}"
        replies = [e.response for e in (error, cause) if isinstance(e, errors.HfHubHTTPError)]
        if any(reply.status_code == 404 for reply in replies):  # a mirror's names no reason
            return None
        if replies or not isinstance(error, errors.LocalEntryNotFoundError):
            raise UsageError(failure) from error
        if is_offline_mode():
            return None
        raise UnreachableError(f"{failure}; HF_HUB_OFFLINE=1 uses only the cache") from error
