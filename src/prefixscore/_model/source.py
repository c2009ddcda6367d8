"""Where a model's files are, and which exact version they hold."""

import hashlib
import json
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

    def file(self, filename: str) -> Path | None:
        """The local path of one of its files, downloaded if need be; None if it has none."""
        if self.commit is None:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        from huggingface_hub import try_to_load_from_cache

        # The cache also remembers which files a commit does not have.
        if (cached := try_to_load_from_cache(self.name, filename, revision=self.commit)) is None:
            return _download(self.name, filename, self.commit)
        return Path(cached) if isinstance(cached, str) else None

    def read_json(self, filename: str) -> Any:
        """An empty object if it has no such file."""
        return json.loads(path.read_bytes()) if (path := self.file(filename)) else {}

    def fingerprint(self) -> str:
        """The commit, or for a folder a digest of its files."""
        if self.commit:
            return self.commit
        digest = hashlib.sha256()
        for path in sorted(Path(self.name).iterdir()):
            if path.suffix in _MODEL_FILES and path.is_file():
                with path.open("rb") as file:
                    digest.update(path.name.encode() + hashlib.file_digest(file, "sha256").digest())
        return f"sha256:{digest.hexdigest()}"


def locate(name: str, revision: str | None = None) -> Source:
    folder = Path(name).expanduser()
    if name and folder.is_dir():
        if revision:
            raise UsageError(f"a revision is for models on the Hub, but {name} is a folder")
        return Source(str(folder.resolve()), None)
    if folder.exists() or name.startswith((".", "/", "~")):
        raise UsageError(f"cannot load the model {name!r}: there is no such folder")
    for marker in _MARKER_FILES:
        if path := _download(name, marker, revision):
            return Source(name, path.parent.name)  # the Hub's cache names snapshots by commit
    at = f" at revision {revision!r}" if revision else ""
    raise UsageError(
        f"cannot load the model {name!r}{at}: it is not a folder, and neither the Hugging Face "
        "Hub nor its local cache gave a model of that name"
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
    """The revision, unless `name` is a folder: other libraries ignore it there."""
    return None if Path(name).expanduser().is_dir() else revision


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
