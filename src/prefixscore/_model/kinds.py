"""Which kind of model a checkpoint holds, found without loading its weights."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from prefixscore._errors import UsageError
from prefixscore._model.checkpoint import Checkpoint
from prefixscore._model.source import ADAPTER_CONFIG, Source, UnreachableError

AGENTJEV_BACKBONE, VALUE_HEAD = "path_encoder.backbone.", "v_head.summary."
_OTHER_HEADS = ("Classification", "ForMaskedLM", "ForQuestionAnswering", "ForMultipleChoice")
_VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")


class Kind:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def check_causal(self) -> None:
        """Refuse anything but a causal language model."""
        if self._why_not_causal:
            raise UsageError(self._why_not_causal)

    @cached_property
    def only_ranks(self) -> bool:
        """Whether it has a classification or value head. If that cannot be run, this raises."""
        try:
            config = self._checkpoint.config
        except UsageError:
            return False  # `check_causal` can say more
        if not self._has_classification_head:
            return bool(self.value_head)
        name, adapter = self._checkpoint.name, self._checkpoint.adapter
        most = 2 if self._is_decoder else 1  # a config that names no number is read as 2
        if config.num_labels > most and not adapter:
            raise UsageError(
                f"{name} has {config.num_labels} labels, and a score needs exactly one"
            )
        return True

    @cached_property
    def is_classifier(self) -> bool:
        """Whether that head is on a causal model."""
        return self.only_ranks and not self.is_encoder

    @cached_property
    def is_encoder(self) -> bool:
        """Whether that head is on a model whose tokens see the later ones, such as BERT."""
        return self.only_ranks and self._has_classification_head and not self._is_decoder

    @cached_property
    def value_head(self) -> Path | None:
        """The file with the head by which TRL and LlamaFactory make a causal model give rewards."""
        if self._has_classification_head or self.agentjev_weights:
            return None
        source, adapter = self._checkpoint.source, self._checkpoint.adapter
        with self._checkpoint.loading("weights"):
            return (adapter and _find_value_head(adapter)) or _find_value_head(source)

    @cached_property
    def agentjev_weights(self) -> Path | None:
        """The file of weights, if it holds AgentJev's backbone and head, and no output layer."""
        from safetensors import SafetensorError, safe_open

        # On the Hub, looking costs a download, which a plain causal model is spared.
        source = self._checkpoint.source
        path, looks_plain = None, source.commit and self._checkpoint.config.architectures
        with suppress(UnreachableError):  # if that was wrong, loading finds weights missing
            if not looks_plain or source.file("temperatures.json"):
                path = source.file("model.safetensors")
        if not path:
            return None
        try:
            with safe_open(str(path), "numpy") as file:
                names = file.keys()
        except (SafetensorError, OSError):
            return None  # loading the weights will say what is wrong
        return path if any(name.startswith(AGENTJEV_BACKBONE) for name in names) else None

    def causal_loaders(self) -> Iterator[Callable[..., Any]]:
        """The ways to load it as a causal language model, best first."""
        import transformers

        config = self._checkpoint.config
        remote = getattr(config, "auto_map", None) or {}
        for known, auto in (
            (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, "AutoModelForCausalLM"),
            (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, "AutoModelForImageTextToText"),
        ):
            if type(config) in known or auto in remote:
                yield getattr(transformers, auto).from_pretrained

    @property
    def _loads_as_causal(self) -> bool:
        has_encoder = getattr(self._checkpoint.config, "is_encoder_decoder", False)
        return not has_encoder and any(self.causal_loaders())

    @property
    def _is_decoder(self) -> bool:
        return getattr(self._checkpoint.config, "is_decoder", True) and self._loads_as_causal

    @cached_property
    def _has_classification_head(self) -> bool:
        classes, adapter = self._checkpoint.config.architectures or (), self._checkpoint.adapter
        with self._checkpoint.loading("config"):
            if adapter and adapter.read_json(ADAPTER_CONFIG).get("task_type") == "SEQ_CLS":
                return True
        return any(name.endswith("ForSequenceClassification") for name in classes)

    @cached_property
    def _why_not_causal(self) -> str | None:
        checkpoint, name = self._checkpoint, self._checkpoint.name
        with checkpoint.loading("config"):
            if checkpoint.source.read_json("config.json").get("model_type") == "omnivoice":
                return (
                    f"{name} is an OmniVoice checkpoint, not a causal language model; "
                    "use it with audio-loss"
                )
        if self.agentjev_weights:
            return (
                f"{name} is an AgentJev checkpoint: it has no output layer, so it cannot give "
                "log-probabilities; use it with decide"
            )
        if self._has_classification_head and not self._is_decoder:
            return (
                f"{name} is an encoder ({checkpoint.config.model_type}), not a causal language "
                "model; with a head of one label, it suits only rerank"
            )
        classes = checkpoint.config.architectures or []
        if any(map(_has_no_output_layer, classes)) or not self._loads_as_causal:
            kind = ", ".join(classes) or checkpoint.config.model_type
            advice = "; a head of one label suits pairs and rerank" * ("SequenceClass" in kind)
            return f"{name} is a {kind}, not a causal language model{advice}"
        if self._has_classification_head:
            return "the adapter has a classification head; use it with pairs or rerank"
        return None


def _has_no_output_layer(class_name: str) -> bool:
    is_bare_body = class_name.endswith("Model") and "LMHead" not in class_name
    return is_bare_body or class_name.endswith(_OTHER_HEADS)


def _find_value_head(source: Source) -> Path | None:
    """It is in a file of its own, or in one of the model's."""
    with suppress(UnreachableError):  # then only the cache can serve, as in offline mode
        if own := next(filter(None, map(source.file, _VALUE_HEAD_FILES)), None):
            return own
        for name in ("model.safetensors", "pytorch_model.bin"):
            if index := source.read_json(f"{name}.index.json"):
                shard = index["weight_map"].get(f"{VALUE_HEAD}weight")
                return shard and source.file(shard)
            if (names := source.tensor_names(name)) is not None:
                return source.file(name) if f"{VALUE_HEAD}weight" in names else None
    return None
