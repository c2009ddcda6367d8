"""A Hugging Face tokenizer, held to the scoring rule: its opening tokens once, and never EOS."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from prefixscore._engine.ragged import Tokens, common_prefix
from prefixscore._errors import RowError, first_line
from prefixscore._text.cuts import Cuts, find_cuts


class Tokenizer:
    def __init__(self, hf: Any) -> None:
        self.hf = hf
        self._backend = getattr(hf, "backend_tokenizer", None)
        # This call also clears any padding or truncation that the tokenizer was saved with.
        bare = hf("a", add_special_tokens=False)["input_ids"]
        marked = hf("a")["input_ids"]
        first = next((i for i in range(len(marked)) if marked[i : i + len(bare)] == bare), 0)
        self.opening: Tokens = np.array(marked[:first], np.int32)
        """The tokens that this tokenizer puts before all text: none, BOS, or for some two."""
        openers = (*marked[:first], hf.bos_token_id, hf.eos_token_id)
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
        """The tokens after the opening ones, of which the text may have spelt some out."""
        spelt = common_prefix(self.opening, tokens)
        if spelt == len(self.opening):
            return tokens
        return np.concatenate([self.opening, tokens[spelt:]])


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and message.get("content") is not None


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"bad text: {text[error.start]!a} is half of a surrogate pair") from None
