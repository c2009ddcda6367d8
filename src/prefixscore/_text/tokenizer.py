"""A Hugging Face tokenizer, held to the scoring rule: BOS at most once, and never EOS."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from prefixscore._engine.ragged import Tokens
from prefixscore._errors import RowError, first_line
from prefixscore._text.cuts import Cuts, find_cuts


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._backend = getattr(hf, "backend_tokenizer", None)
        # This call also clears any padding or truncation that the tokenizer was saved with.
        bare = hf("a", add_special_tokens=False)["input_ids"]
        marked = hf("a")["input_ids"]
        self.added_bos: int | None = marked[0] if marked[:1] != bare[:1] and bare else None
        """The token that this tokenizer puts before all text, if any."""
        openers = (self.added_bos, hf.bos_token_id, hf.eos_token_id)
        self.opener: int | None = next((token for token in openers if token is not None), None)
        """What goes before a first token that must be scored."""

    @cached_property
    def cuts(self) -> Cuts | None:
        return None if self._backend is None else find_cuts(self._backend)

    def ids(self, texts: list[str]) -> list[list[int]]:
        """Each text's tokens, with no special token added. The texts must be valid Unicode."""
        if self._backend is None:
            return self.hf(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [e.ids for e in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """The same as arrays. A text that is not valid raises `RowError`."""
        check_unicode("".join(texts))
        return [np.array(tokens, np.int32) for tokens in self.ids(list(texts))]

    def decode_each(self, tokens: Sequence[int]) -> list[str]:
        return [self.hf.decode([token], clean_up_tokenization_spaces=False) for token in tokens]

    def chat_prompt(self, prompt: object) -> str:
        """Text, or a list of messages, through the chat template, ready for the reply."""
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        if not (isinstance(messages, list) and messages and all(map(_is_message, messages))):
            raise RowError("bad prompt: expected text, or messages with a role and a content")
        try:
            return self.hf.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        except Exception as error:  # a template may raise anything
            raise RowError(f"chat template failed: {first_line(error)}") from error

    def with_bos(self, tokens: Tokens) -> Tokens:
        if self.added_bos is None or (len(tokens) and tokens[0] == self.added_bos):
            return tokens
        return np.concatenate([[self.added_bos], tokens], dtype=np.int32)


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and message.get("content") is not None


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"bad text: {text[error.start]!a} is half of a surrogate pair") from None
