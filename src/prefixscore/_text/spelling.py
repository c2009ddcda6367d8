"""The text of each token, such that a run of them, joined, gives back what it spells."""

import re
from collections.abc import Sequence
from functools import cache
from os.path import commonprefix
from typing import Any

BROKEN = "\ufffd"
"""What a decoder writes for part of a character."""
IMAGE = "\ufffc"
"""What stands for one of an image's tokens."""
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")


class Speller:
    def __init__(self, hf: Any) -> None:
        self._hf = hf
        # After a word, since a decoder drops the space that opens a text.
        self._anchor: list[int] = hf("a", add_special_tokens=False)["input_ids"]
        self._anchor_text = self._decode([])
        self._alone: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self.adds_space = self.alone(self._anchor[0]).startswith(" ") if self._anchor else False
        """SentencePiece opens a text, and what follows a special token, with a space of its own."""

    def alone(self, token: int) -> str:
        if token < 0:
            return IMAGE
        if token not in self._alone:
            self._alone[token] = self._decode([token]).removeprefix(self._anchor_text)
        return self._alone[token]

    def bytes_of(self, token: int) -> bytes:
        text = self.alone(token)
        if BROKEN not in text:
            return text.encode()
        piece, letters = self._hf.convert_ids_to_tokens(token), _byte_level_letters()
        if byte := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return (
            bytes(map(letters.__getitem__, piece)) if set(piece) <= set(letters) else text.encode()
        )

    def name(self, token: int) -> str:
        """Its text or, for part of a character, its bytes as OpenAI writes them."""
        if token not in self._names:
            text, own = self.alone(token), self.bytes_of(token)
            escaped = "".join(f"\\x{byte:02x}" for byte in own)
            self._names[token] = text if own == text.encode() else f"bytes:{escaped}"
        return self._names[token]

    def spell(self, tokens: Sequence[int], before: Sequence[int] = ()) -> list[str]:
        """A character that spans tokens stands whole on the last of them."""
        first = len(before)
        while first and BROKEN in self.alone(before[first - 1]):
            first -= 1
        pending, texts = list(before[first:]), []
        shown = self._anchor_text
        if pending:  # they may end in the first bytes of a character that `tokens` complete
            shown = commonprefix([self._decode(pending), self._decode([*pending, *tokens])])
        for place, token in enumerate(tokens, start=1):
            is_whole = BROKEN not in self.alone(token)
            if is_whole and not pending:
                texts.append(self.alone(token))
                continue
            pending.append(token)
            text = self._decode(pending)
            settled = text if is_whole or place == len(tokens) else text.rstrip(BROKEN)
            texts.append(settled[len(shown) :])
            shown = max(shown, settled, key=len)
            if settled == text:
                pending, shown = [], self._anchor_text
        return texts

    def _decode(self, tokens: list[int]) -> str:
        return self._hf.decode([*self._anchor, *tokens], clean_up_tokenization_spaces=False)


@cache
def _byte_level_letters() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
