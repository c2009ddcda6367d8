from functools import cache

import numpy as np
import pytest

from prefixscore import Scorer
from tests.support import eager_log_probs, save_model, tiny_module, tiny_tokenizer


@pytest.fixture(scope="session")
def plain(tmp_path_factory):
    """The tiny model with no chat template."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    return Scorer(save_model(tmp_path_factory.mktemp("plain"), tiny_module(), tokenizer))


@pytest.fixture(scope="session")
def forward():
    """Gives the totals and token counts of replies to a prompt, by the tiny model's own forward."""
    module, tokenizer = tiny_module(), tiny_tokenizer()

    @cache
    def one(prompt, reply):
        stem, path = tokenizer.encode(prompt), tokenizer.encode(prompt + reply)
        assert path[: len(stem)] == stem
        return sum(eager_log_probs(module, path, len(stem))), len(path) - len(stem)

    return lambda prompt, replies: np.array([one(prompt, reply) for reply in replies]).T
