import os
from typing import Any

from prefixscore._model import Model, ModelOptions
from prefixscore._text.tokenizer import Tokenizer


def as_tokenizer(tokenizer: Any) -> Tokenizer:
    """From a Hub name, a folder, or a transformers tokenizer."""
    if isinstance(tokenizer, str | os.PathLike):
        return Model(ModelOptions(os.fspath(tokenizer))).tokenizer
    return Tokenizer(tokenizer)
