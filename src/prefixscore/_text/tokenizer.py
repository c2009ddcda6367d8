"""A Hugging Face tokenizer, held to the scoring rule: its opening tokens once, and never EOS."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from prefixscore._engine.trie.ragged import Tokens, common_prefix
from prefixscore._errors import RowError
from prefixscore._text.cuts import Cuts, find_cuts
from prefixscore._text.spelling import Speller

_ALWAYS_TOKENISED, _CHARACTERS_AT_ONCE = 1 << 17, 1 << 20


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
        self.closing: Tokens = np.array(marked[first + len(bare) :], np.int32)
        """Those that it puts after all text. Only a classification head reads them."""
        openers = (*marked[:first], hf.bos_token_id, hf.eos_token_id)
        self.opener: int | None = next((token for token in openers if token is not None), None)
        """What goes before a first token that must be scored."""

    @cached_property
    def cuts(self) -> Cuts | None:
        return None if self._backend is None else find_cuts(self._backend)

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.hf)

    @cached_property
    def special(self) -> frozenset[int]:
        return frozenset([*self.hf.all_special_ids, *self.hf.added_tokens_decoder])

    @cached_property
    def unknown(self) -> int | None:
        """The token for text that it cannot spell. GPT-2 names its EOS so, but spells any text."""
        token = self.hf.unk_token_id
        return None if token in (self.hf.bos_token_id, self.hf.eos_token_id) else token

    def ids(self, texts: list[str]) -> Iterator[list[int]]:
        """Each text's tokens, with no special token added. The texts must be valid Unicode."""
        batches = np.cumsum(np.fromiter(map(len, texts), np.int64)) // _CHARACTERS_AT_ONCE
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(batches)) + 1, len(texts)]):
            batch = texts[start:stop]
            if self._backend is None:
                yield from self.hf(batch, add_special_tokens=False, verbose=False)["input_ids"]
            else:
                encodings = self._backend.encode_batch_fast(batch, add_special_tokens=False)
                yield from (encoding.ids for encoding in encodings)

    def excess(
        self, text: str, limit: int | None, *, at_end: bool = False
    ) -> tuple[int, int] | None:
        """For a huge text, a count of characters at one end, and their tokens: far over `limit`.

        Tokenising megabytes takes seconds and gigabytes, and need not be done to refuse them.
        """
        size = max(_ALWAYS_TOKENISED, 16 * limit) if limit else len(text)
        while limit and size < len(text):
            [tokens] = self.encode([text[-size:] if at_end else text[:size]])
            if len(tokens) > 2 * limit:
                return size, len(tokens)
            size *= 2
        return None

    def refuse_huge(self, text: str, context: int | None, what: str) -> None:
        if found := self.excess(text, context):
            raise RowError(
                f"too long: {what} has {found[1]} tokens in its first {found[0]} characters, "
                f"but the model's context is {context}"
            )

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """The same as arrays. A text that is not valid raises `RowError`."""
        check_unicode("".join(texts))
        return [np.array(tokens, np.int32) for tokens in self.ids(list(texts))]

    def without_last(self, text: str, tokens: int) -> str:
        """The text, short of about that many tokens, and at least of one character."""
        found = self.hf(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        starts = [0, *(start for start, _ in found["offset_mapping"])][-tokens:]
        return text[: min(starts[0], len(text) - 1)]

    def with_bos(self, tokens: Tokens) -> Tokens:
        """The tokens after the opening ones, of which the text may have spelt some out."""
        spelt = common_prefix(self.opening, tokens)
        if spelt == len(self.opening):
            return tokens
        return np.concatenate([self.opening, tokens[spelt:]])


def check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"bad text: {text[error.start]!a} is half of a surrogate pair") from None
