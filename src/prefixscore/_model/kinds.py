"""Which kind of model a checkpoint holds, found without loading its weights."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from prefixscore._errors import UsageError
from prefixscore._model.classifier import has_classification_head
from prefixscore._model.source import UnreachableError

if TYPE_CHECKING:
    from prefixscore._model.model import Model

AGENTJEV_BACKBONE = "path_encoder.backbone."
_OTHER_HEADS = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "ForMultipleChoice")


def find_agentjev_weights(model: "Model") -> Path | None:
    from safetensors import SafetensorError, safe_open

    # On the Hub, looking costs a download, which a plain causal model is spared.
    path, looks_plain = None, model.source.commit and model.config.architectures
    with suppress(UnreachableError):  # if that was wrong, loading finds weights missing
        if not looks_plain or model.source.file("temperatures.json"):
            path = model.source.file("model.safetensors")
    if not path:
        return None
    try:
        with safe_open(str(path), "numpy") as file:
            names = file.keys()
    except (SafetensorError, OSError):
        return None  # loading the weights will say what is wrong
    return path if any(name.startswith(AGENTJEV_BACKBONE) for name in names) else None


def refuse_unless_causal(model: "Model") -> None:
    from prefixscore._model.weights import causal_loaders

    name = model.options.model
    with model.loading("config"):
        saved = model.source.file("config.json")
        if saved and json.loads(saved.read_bytes()).get("model_type") == "omnivoice":
            raise UsageError(
                f"{name} is an OmniVoice checkpoint, not a causal language model; "
                "use it with audio-loss"
            )
    if model.agentjev_weights:
        raise UsageError(
            f"{name} is an AgentJev checkpoint: it has no output layer, so it cannot give "
            "log-probabilities; use it with decide"
        )
    config = model.config
    classes = config.architectures or []
    if (
        any(map(_has_no_output_layer, classes))
        or not any(causal_loaders(config))
        or getattr(config, "is_encoder_decoder", False)
    ):
        kind = ", ".join(classes) or config.model_type
        advice = "; a head of one label suits pairs and rerank" * ("SequenceClass" in kind)
        raise UsageError(f"{name} is a {kind}, not a causal language model{advice}")
    if has_classification_head(config, model.adapter):
        raise UsageError("the adapter has a classification head; use it with pairs or rerank")


def _has_no_output_layer(class_name: str) -> bool:
    is_bare_body = class_name.endswith("Model") and "LMHead" not in class_name
    return is_bare_body or class_name.endswith(_OTHER_HEADS)
