"""What sentence-transformers' `CrossEncoder` would do with a checkpoint, read from its files."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from prefixscore._engine.ragged import Tokens
from prefixscore._errors import RowError, UsageError, first_line
from prefixscore._model import Model
from prefixscore._text.tokenizer import Tokenizer, check_unicode

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "Identity": lambda values: values,
    "Tanh": np.tanh,
}
sigmoid = _ACTIVATIONS["Sigmoid"]


@dataclass(frozen=True)
class CrossEncoder:
    activation: Callable[[np.ndarray], np.ndarray]
    instruction: str | None
    logit_tokens: list[int]
    """The score is the first one's logit, less that of any second. A classifier has none."""
    message_format: str | None
    """Either "flat" or "structured". None means that the tokenizer joins the two texts."""
    template_options: Mapping[str, Any] = field(default_factory=dict)

    def tokens(self, tokenizer: Tokenizer, query: str, document: str) -> Tokens:
        check_unicode(query + document)
        if self.message_format:
            return tokenizer.encode([self._rendered(tokenizer, query, document)])[0]
        pair = (self.instruction or "") + query, document
        return np.array(tokenizer.hf([pair], verbose=False)["input_ids"][0], np.int32)

    def _rendered(self, tokenizer: Tokenizer, query: str, document: str) -> str:
        texts = {"system": self.instruction} if self.instruction else {}
        flat = self.message_format == "flat"
        messages = [
            {"role": role, "content": text if flat else [{"type": "text", "text": text}]}
            for role, text in (texts | {"query": query, "document": document}).items()
        ]
        try:
            return tokenizer.hf.apply_chat_template(
                messages, tokenize=False, **self.template_options
            )
        except Exception as error:  # a template may raise anything
            raise RowError(f"chat template failed: {first_line(error)}") from error


def read_cross_encoder(model: Model) -> CrossEncoder | None:
    """None for a causal model that was not saved as one."""
    with model.loading("settings for reranking"):
        settings = _json(model, "config_sentence_transformers.json")
        saved = settings.get("model_type") == "CrossEncoder"
        if not (saved or model.is_classifier):
            return None
        first = _json(model, "sentence_bert_config.json") if saved else {}
        options = dict(first.get("processing_kwargs", {}).get("chat_template", {}))
        options.pop("restore_suffix", None)
        found = CrossEncoder(
            _activation(settings, model.config),
            settings.get("prompts", {}).get(settings.get("default_prompt_name")),
            _logit_tokens(model, _json(model, "modules.json")[1:] if saved else []),
            None,
            options,
        )
        if "modality_config" in first:
            message = first["modality_config"].get("message")
            return replace(found, message_format=message and message.get("format", "flat"))
        return replace(found, message_format=None if saved else _format_that_shows(found, model))


def _json(model: Model, name: str) -> Any:
    path = (model.adapter and model.adapter.file(name)) or model.source.file(name)
    return json.loads(path.read_bytes()) if path else {}


def _activation(settings: Mapping[str, Any], config: Any) -> Callable[[np.ndarray], np.ndarray]:
    path = (
        settings.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    if (name := path.rpartition(".")[2]) not in _ACTIVATIONS:
        raise ValueError(f"its activation is {name}, and not one of {', '.join(_ACTIVATIONS)}")
    return _ACTIVATIONS[name]


def _logit_tokens(model: Model, later_modules: list[dict[str, str]]) -> list[int]:
    kinds = [module["type"].rpartition(".")[2] for module in later_modules]
    if kinds != ([] if model.is_classifier else ["LogitScore"]):
        raise UsageError(
            f"{model.options.model} is a CrossEncoder ending in {', '.join(kinds) or 'nothing'}; "
            "only a classification head or a LogitScore can be run"
        )
    settings = _json(model, f"{later_modules[0]['path']}/config.json") if kinds else {}
    tokens = (settings.get(f"{side}_token_id") for side in ("true", "false"))
    return [token for token in tokens if token is not None]


def _format_that_shows(found: CrossEncoder, model: Model) -> str | None:
    """A classifier's chat template is used if it has a place for a query and a document."""
    tokenizer, texts = model.tokenizer, ("onequery", "onedocument")
    for name in ("flat", "structured") if tokenizer.hf.chat_template else ():
        try:
            tokens = replace(found, message_format=name).tokens(tokenizer, *texts)
        except RowError:
            continue
        if all(text in tokenizer.hf.decode(tokens) for text in texts):
            return name
    return None
