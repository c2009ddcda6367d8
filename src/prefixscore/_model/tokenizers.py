"""A tokenizer in the place of a model, for the tasks that need no more."""

import os
from typing import Any

from prefixscore._model import Model, ModelOptions
from prefixscore._text.tokenizer import Tokenizer


class _LoadedTokenizer(Model):
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = Tokenizer(tokenizer)


def tokenizer_only(tokenizer: Any) -> Model:
    """From a Hub name, a folder, or a transformers tokenizer."""
    if isinstance(tokenizer, str | os.PathLike):
        return Model(ModelOptions(os.fspath(tokenizer)))
    return _LoadedTokenizer(tokenizer)
