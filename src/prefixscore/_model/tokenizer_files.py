"""Loading the tokenizer that a model, or its adapter, was trained with."""

import json
import os
from contextlib import suppress
from typing import Any

from prefixscore._model.formats.gguf import Gguf
from prefixscore._model.options import ModelOptions
from prefixscore._model.source import Source, UnreachableError, locate

_TEKKEN, _TEMPLATE = "tekken.json", "chat_template.jinja"
_OWN_TOKENIZER = ("tokenizer_config.json", "tokenizer.json", _TEKKEN)
_PROCESSORS_TEMPLATE = "chat_template.json"  # where older vision-language checkpoints keep it
_OPTIONAL = (
    *(*_OWN_TOKENIZER, _TEMPLATE, _PROCESSORS_TEMPLATE),
    *("special_tokens_map.json", "added_tokens.json"),
)


def load_tokenizer(base: Source, adapter: Source | None, *, trust_remote_code: bool) -> Any:
    if not adapter:
        return _load(base, trust_remote_code)
    own = any(map(adapter.file, _OWN_TOKENIZER))
    tokenizer = _load(adapter if own else base, trust_remote_code)
    if template := adapter.file(_TEMPLATE):
        tokenizer.chat_template = template.read_text("utf-8")
    elif own and not tokenizer.chat_template:
        with suppress(ValueError):  # the base model need not have a tokenizer
            tokenizer.chat_template = _load(base, trust_remote_code).chat_template
    return tokenizer


def given_tokenizer(given: Any, options: ModelOptions) -> Any:
    """The transformers tokenizer that a Hub name, a folder or a processor holds."""
    if isinstance(given, str | os.PathLike):
        given = _load(locate(os.fspath(given)), options.trust_remote_code)
    return getattr(given, "tokenizer", given)


def _load(source: Source, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    if path := source.gguf_path:
        return Gguf(path).tokenizer()
    # transformers takes a server's error for "no such file", and goes on without that file.
    files = {}
    with suppress(UnreachableError):  # then only the cache can serve, as in offline mode
        for name in _OPTIONAL:
            files[name] = source.file(name)
    if files.get(_TEKKEN) and not files["tokenizer.json"]:
        return _from_tekken(str(files[_TEKKEN]))
    # This also keeps mistral-common out, whose tokenizer reads control tokens as plain text.
    options = {"fix_mistral_regex": True} if files.get(_TEKKEN) else {}
    loaded = AutoTokenizer.from_pretrained(
        source.name, revision=source.commit, trust_remote_code=trust_remote_code, **options
    )
    # Given no tokenizer files, transformers makes one that turns all text into nothing.
    if len(loaded) <= len(loaded.all_special_ids) + 1:
        raise ValueError("it has no tokenizer files")
    if not loaded.chat_template and (saved := files.get(_PROCESSORS_TEMPLATE)):
        loaded.chat_template = json.loads(saved.read_bytes())["chat_template"]
    return loaded


def _from_tekken(path: str) -> Any:
    from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

    tokenizer = convert_tekken_tokenizer(path)
    tokenizer.add_bos_token = True  # as Mistral's own code does
    return tokenizer
