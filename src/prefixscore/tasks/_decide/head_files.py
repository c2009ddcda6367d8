"""A head on disk: safetensors and JSON, so that nothing is ever unpickled."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from prefixscore._errors import RowError, UsageError, first_line, reworded
from prefixscore._inputs.checksums import is_sealed, sealed
from prefixscore._model import Model
from prefixscore.tasks._decide.questions import Question
from prefixscore.tasks._decide.readout.spec import Readout, Readouts, by_question, readout_for
from prefixscore.tasks._decide.scope import Scope, parse_scope

FORMAT_VERSION = 3
"""Versions 1 and 2 hold AgentJev's kind of head, with temperatures, and have no checksum.
Version 1 has no `fitted_on`, and version 2 has no `offered` in it."""
DESCRIPTION, WEIGHTS = "head.json", "head.safetensors"
_TYPES_WITH_A_TEMPERATURE = ("boolean", "choice", "score")


@dataclass(frozen=True)
class HeadFiles:
    weights: Path
    temperatures: Mapping[str, float] = field(hash=False)
    weights_sha256: str | None = None
    """None for the head inside a checkpoint, which the model's own revision covers."""
    backbone: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The identity of the model that it was fitted on."""
    scope: Scope | None = field(default=None, hash=False, compare=False)
    readouts: Readouts = field(default_factory=dict, hash=False)
    """There are none in AgentJev's kind of head."""

    @property
    def digest(self) -> str:
        """Of all that decides the head's results."""
        rest = list(map(asdict, self.readouts.values())) or self.temperatures
        content = json.dumps([self.weights_sha256, rest], sort_keys=True)
        return f"sha256:{hashlib.sha256(content.encode()).hexdigest()}"

    def check_weights(self) -> None:
        stated = self.weights_sha256
        if stated and stated != hashlib.sha256(self.weights.read_bytes()).hexdigest():
            raise ValueError("it is not the file that was saved with head.json")

    @contextmanager
    def reading_weights(self) -> Iterator[None]:
        """Checks them, and names the file in any error."""
        from safetensors import SafetensorError

        failure = f"cannot load the head in {self.weights}: "
        unreadable = OSError, ValueError, SafetensorError, AssertionError
        with reworded(failure, *unreadable), reworded(f"{failure}it lacks ", KeyError):
            self.check_weights()
            yield

    def readouts_for(self, questions: Sequence[Question]) -> list[Readout]:
        """The questions are within its scope."""
        found = (readout_for(self.readouts, question) for question in questions)
        return [readout for readout in found if readout]

    def thresholds_for(self, question: Question) -> list[float] | None:
        readout = readout_for(self.readouts, question)
        return readout.thresholds_for(question) if readout else None

    def check_fitted_on(self, identity: Mapping[str, Any]) -> None:
        # Names are left out, so that a folder may be moved.
        if any(self.backbone.get(key) != identity[key] for key in ("revision", "adapter_revision")):
            raise UsageError(
                f"the head in {self.weights.parent} was fitted on {_describe(self.backbone)}, "
                f"and means nothing over {_describe(identity)}; fit one for this model"
            )

    def check_processor(self, options: Mapping[str, Any] | None) -> None:
        fitted = self.backbone.get("processor_options") or {}
        if self.backbone.get("images") and fitted != dict(options or {}):
            raise UsageError(
                f"the head in {self.weights.parent} was fitted with the processor options "
                f"{json.dumps(fitted)}; pass the same, with --processor-option"
            )

    def check_reads(self, *, images: bool) -> None:
        """It would answer a state of the other kind just as surely, and mean nothing by it."""
        if images and not self.backbone.get("images"):
            raise RowError("not text: the row has an image, and the head was fitted on text")
        if self.backbone.get("images") and not (images or self.backbone.get("texts")):
            raise RowError("no image: the head was fitted on images; --image-column names them")


def built_in_head(model: Model) -> HeadFiles | None:
    """That of an AgentJev checkpoint, which keeps it in one file with the backbone."""

    def read(weights: Path) -> HeadFiles:
        with model.checkpoint.loading("temperatures.json"):
            stored = model.checkpoint.source.read_json("temperatures.json")
            return HeadFiles(weights, _parse_temperatures(stored))

    weights = model.kind.agentjev_weights
    return model.keep("built-in head", lambda: read(weights)) if weights else None


def read_head_folder(folder: str) -> HeadFiles:
    path = Path(folder, DESCRIPTION)
    try:
        stored = json.loads(path.read_bytes())
        if (version := stored["format_version"]) in range(1, FORMAT_VERSION + 1):
            if (version > 2 or "checksum" in stored) and not is_sealed(stored):
                raise ValueError("it does not match its checksum")
            temperatures = _parse_temperatures(stored["temperatures"]) if version < 3 else {}
            readouts = [Readout(**own) for own in stored["readouts"]] if version > 2 else []
            digest, backbone = str(stored["weights_sha256"]), dict(stored["backbone"])
            scope = parse_scope(stored["fitted_on"]) if version > 1 else None
            weights = Path(folder, WEIGHTS)
            return HeadFiles(weights, temperatures, digest, backbone, scope, by_question(readouts))
    except OSError as error:
        raise UsageError(
            f"cannot read {path}: {error.strerror}. A head is a folder that `prefixscore fit` wrote"
        ) from error
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged, or is not a head's: {first_line(error)}") from error
    raise UsageError(f"{path} has format version {version}; a newer prefixscore wrote it")


def head_folder_files(
    weights: bytes,
    readouts: Sequence[Readout],
    backbone: Mapping[str, Any],
    scope: Scope,
    report: Mapping[str, Any],
) -> dict[str, bytes]:
    """The files of a head's folder, by name, in the order to write them."""
    description = {
        "format_version": FORMAT_VERSION,
        "backbone": backbone,
        "weights_sha256": hashlib.sha256(weights).hexdigest(),
        "report": report,
        "readouts": list(map(asdict, readouts)),
        "fitted_on": scope,
    }
    return {WEIGHTS: weights, DESCRIPTION: json.dumps(sealed(description), indent=1).encode()}


def _parse_temperatures(stored: Any) -> dict[str, float]:
    """Each question type's temperature, given bare or as `{"temperature": t}`; 1 if absent."""
    temperatures = {}
    for kind in _TYPES_WITH_A_TEMPERATURE:
        value = dict(stored).get(kind, 1.0)
        value = value.get("temperature") if isinstance(value, dict) else value
        if not isinstance(value, int | float) or not 0 < value < math.inf:
            raise ValueError(f"the temperature of {kind} is {value!r}, not a positive number")
        temperatures[kind] = float(value)
    return temperatures


def _describe(identity: Mapping[str, Any]) -> str:
    text = f"{identity.get('model')} ({identity.get('revision')!s:.19})"
    if identity.get("adapter"):
        text += (
            f" with the adapter {identity['adapter']} ({identity.get('adapter_revision')!s:.19})"
        )
    return text
