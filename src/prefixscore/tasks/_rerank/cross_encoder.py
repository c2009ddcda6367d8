"""What sentence-transformers' `CrossEncoder` would do with a checkpoint, read from its files."""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from prefixscore._engine.trie.ragged import NO_TOKENS, Tokens, common_prefix
from prefixscore._errors import RowError, UsageError, reworded
from prefixscore._model import Model
from prefixscore._text.tokenizer import Tokenizer, check_unicode

_ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "Sigmoid": lambda values: np.exp(-np.logaddexp(0, -values)),
    "Identity": lambda values: values,
    "Tanh": np.tanh,
}
sigmoid = _ACTIVATIONS["Sigmoid"]
_ROLES = ("query", "document")
_LONGEST_REAL_LENGTH = 10**9  # a tokenizer with no limit has a far larger number


class Joined(NamedTuple):
    tokens: Tokens
    types: Sequence[int] | None = None
    """Each token's segment, if the tokenizer gives them."""
    cut: bool = False
    """Whether the checkpoint's own limit cut it."""


@dataclass(frozen=True)
class CrossEncoder:
    activation: Callable[[np.ndarray], np.ndarray]
    instruction: str | None
    logit_tokens: list[int]
    """The score is the first one's logit, less that of any second. A classifier has none."""
    message_format: str | None
    """Either "flat" or "structured". None means that the tokenizer joins the two texts."""
    processing: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The checkpoint's `processing_kwargs`."""
    max_length: int | None = None
    """The checkpoint's own limit, to which a longer pair is cut."""
    cutter: Any = None
    """A copy of the tokenizer, since asking one to truncate changes it for all its users."""

    def joined(self, tokenizer: Tokenizer, query: str, documents: Sequence[str]) -> list[Joined]:
        """The query with each document."""
        check_unicode("".join([query, *documents]))
        if self.message_format:
            return [self._in_a_chat(tokenizer, query, document) for document in documents]
        pairs = [((self.instruction or "") + query, document) for document in documents]
        found, length = _encoded(tokenizer.hf, pairs, cut=False, verbose=False), self.max_length
        if long := [n for n, one in enumerate(found) if length and len(one.tokens) > length]:
            cuts = {"truncation": _setting(self.processing, "truncation", "longest_first")}
            # The library has no type of its own for this.
            with reworded("too long: ", Exception, to=RowError):
                cut = _encoded(
                    self.cutter, [pairs[n] for n in long], cut=True, max_length=length, **cuts
                )
            for number, one in zip(long, cut, strict=True):
                found[number] = one
        return found

    def _in_a_chat(self, tokenizer: Tokenizer, query: str, document: str) -> Joined:
        length, whole = self.max_length, self._as_messages(tokenizer, query, document)
        if not length or len(whole) <= length:
            return Joined(whole)
        kept = whole[-length:] if tokenizer.hf.truncation_side == "left" else whole[:length]
        ending = self._ending(tokenizer)[-length:]
        return Joined(np.concatenate([kept[: length - len(ending)], ending]), cut=True)

    def _ending(self, tokenizer: Tokenizer) -> Tokens:
        """What the template writes after the document. It is kept, as the score is read there."""
        if not _setting(self.processing, "restore_suffix", True):
            return NO_TOKENS
        one, other = (self._as_messages(tokenizer, text, text) for text in ("0", "1 2 3 4"))
        return one[len(one) - common_prefix(one[::-1], other[::-1]) :]

    def _as_messages(self, tokenizer: Tokenizer, query: str, document: str) -> Tokens:
        texts = {"system": self.instruction} if self.instruction else {}
        flat = self.message_format == "flat"
        messages = [
            {"role": role, "content": text if flat else [{"type": "text", "text": text}]}
            for role, text in (texts | {"query": query, "document": document}).items()
        ]
        options = self.processing.get("chat_template", {})
        # A template may raise anything.
        with reworded("chat template failed: ", Exception, to=RowError):
            text = tokenizer.hf.apply_chat_template(messages, tokenize=False, **options)
        return tokenizer.encode([text])[0]


def read_cross_encoder(model: Model) -> CrossEncoder | None:
    """None for a causal model that is no reranker."""
    with model.checkpoint.loading("settings for reranking"):
        settings = _json(model, "config_sentence_transformers.json")
        saved = settings.get("model_type") == "CrossEncoder"
        first = _json(model, "sentence_bert_config.json") if saved else {}
        found = CrossEncoder(
            sigmoid,
            settings.get("prompts", {}).get(settings.get("default_prompt_name")),
            [],
            None,
            first.get("processing_kwargs", {}),
        )
        if message := first.get("modality_config", {}).get("message"):
            found = replace(found, message_format=message.get("format", "flat"))
        elif not saved:
            found = replace(found, message_format=_format_that_shows(found, model))

        if saved or model.kind.only_ranks:
            tokens = _logit_tokens(model, _json(model, "modules.json")[1:] if saved else [])
        elif found.message_format and _is_made_for_pairs(found, model.tokenizer):
            tokens = _yes_and_no(model)
        else:
            return None
        length = _max_length(model, first)
        return replace(
            found,
            activation=_activation(settings, model.checkpoint.config),
            logit_tokens=tokens,
            max_length=length,
            cutter=deepcopy(model.tokenizer.hf) if length and not found.message_format else None,
        )


def _encoded(hf: Any, pairs: list[tuple[str, str]], *, cut: bool, **options: Any) -> list[Joined]:
    found = hf(pairs, return_attention_mask=False, **options)
    types = found.get("token_type_ids") or [None] * len(pairs)
    both = zip(found["input_ids"], types, strict=True)
    return [Joined(np.array(ids, np.int32), own, cut) for ids, own in both]


def _setting(processing: Mapping[str, Mapping[str, Any]], name: str, default: Any) -> Any:
    groups = (processing.get(group, {}) for group in ("chat_template", "text", "common"))
    return next((group[name] for group in groups if name in group), default)


def _max_length(model: Model, first_module: Mapping[str, Any]) -> int | None:
    """None if the checkpoint names no length that the model could read."""
    processing, context = first_module.get("processing_kwargs", {}), model.limits.context
    if _setting(processing, "truncation", True) in (False, "do_not_truncate"):
        return None
    usual = first_module.get("max_seq_length") or model.tokenizer.hf.model_max_length
    length = _setting(processing, "max_length", None) or usual
    if model.kind.is_encoder and context:  # which is always cut, whatever its tokenizer says
        return min(length, context)
    return length if length <= (context or _LONGEST_REAL_LENGTH) else None


def _is_made_for_pairs(found: CrossEncoder, tokenizer: Tokenizer) -> bool:
    """Many chat templates write out any role, and so show a pair without being a reranker's."""
    source = str(tokenizer.hf.chat_template)
    if all(re.search(f"[\"']{role}[\"']", source) for role in _ROLES):
        return True
    frame = tokenizer.hf.decode(found.joined(tokenizer, "", [""])[0].tokens).lower()
    return "add_generation_prompt" not in source and all(role in frame for role in _ROLES)


def _yes_and_no(model: Model) -> list[int]:
    tokens = model.tokenizer.hf.convert_tokens_to_ids(["yes", "no"])
    if {None, model.tokenizer.hf.unk_token_id} & set(tokens):
        raise ValueError("it has a reranker's template, but no tokens 'yes' and 'no' to score")
    return tokens


def _json(model: Model, name: str) -> Any:
    adapter = model.checkpoint.adapter
    return (adapter if adapter and adapter.file(name) else model.checkpoint.source).read_json(name)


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
    if kinds != ([] if model.kind.only_ranks else ["LogitScore"]):
        raise UsageError(
            f"{model.checkpoint.name} is a CrossEncoder ending in {', '.join(kinds) or 'nothing'}; "
            "only a classification head or a LogitScore can be run"
        )
    settings = _json(model, f"{later_modules[0]['path']}/config.json") if kinds else {}
    tokens = (settings.get(f"{side}_token_id") for side in ("true", "false"))
    return [token for token in tokens if token is not None]


def _format_that_shows(found: CrossEncoder, model: Model) -> str | None:
    """A chat template can be used if it has a place for a query and a document."""
    tokenizer, texts = model.tokenizer, ("onequery", "onedocument")
    for name in ("flat", "structured") if tokenizer.hf.chat_template else ():
        try:
            [one] = replace(found, message_format=name).joined(tokenizer, texts[0], texts[1:])
        except RowError:
            continue
        if all(text in tokenizer.hf.decode(one.tokens) for text in texts):
            return name
    return None
