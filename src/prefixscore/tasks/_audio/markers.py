"""Text between OmniVoice's markers. A marker inside the text itself stays text."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from prefixscore._text.tokenizer import Tokenizer

DENOISE = "<|denoise|>"
LANGUAGE = "<|lang_start|>", "<|lang_end|>"
INSTRUCT = "<|instruct_start|>", "<|instruct_end|>"
TEXT = "<|text_start|>", "<|text_end|>"
_STYLE = DENOISE, *LANGUAGE, *INSTRUCT

Piece = tuple[str, str]
"""A marker, and the user's text that follows it."""


def between(markers: tuple[str, str], text: str) -> list[Piece]:
    return [(markers[0], text), (markers[1], "")]


class MarkedEncoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.hf.added_tokens_decoder
        self._reserved = {
            token.content: number
            for number, token in added.items()
            if token.special or token.content in (*_STYLE, *TEXT)
        }
        self._reserved_ids = set(self._reserved.values())

    def warnings(self, *, simple: bool) -> list[str]:
        used = TEXT if simple else (*_STYLE, *TEXT)
        unknown = " ".join(marker for marker in used if marker not in self._reserved)
        return [f"markers not in the tokenizer: {unknown} are plain text"] if unknown else []

    def encode(self, pieces: Sequence[Piece]) -> list[int]:
        [whole] = self._tokenizer.encode(["".join(marker + text for marker, text in pieces)])
        tokens = whole.tolist()
        ours = sum(marker in self._reserved for marker, _ in pieces)
        if sum(token in self._reserved_ids for token in tokens) <= ours:
            return tokens
        tokens = []
        for marker, text in pieces:
            tokens += self._tokenizer.encode([marker])[0].tolist()
            tokens += self._literal.encode(
                text, add_special_tokens=False, split_special_tokens=True
            )
        return tokens

    @cached_property
    def _literal(self) -> Any:
        """A copy, since `split_special_tokens` stays set on a tokenizer after the call."""
        literal = copy.deepcopy(self._tokenizer.hf)
        literal.add_tokens(list(self._reserved), special_tokens=True)
        return literal
