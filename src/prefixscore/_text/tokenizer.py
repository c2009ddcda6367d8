"""A Hugging Face tokenizer, held to the scoring rule: BOS at most once, and never EOS."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefixscore._engine.paths import Tokens
from prefixscore._errors import RowError, first_line

_GAP_BETWEEN_WORDS = re.compile(r"(?<=[^\W\d_]) (?=[^\W\d_])")
_SHORTEST_WORTH_CUTTING = 128  # characters
_SEARCHED_FOR_A_CUT = 256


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
        self._longest_added = max(map(len, hf.get_added_vocab()), default=0)

    def encode(self, texts: Sequence[str]) -> list[Tokens]:
        """Each text's tokens, with no special token added."""
        for text in texts:
            _check_unicode(text)
        if self._backend is None:
            ids = self.hf(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        else:
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=False)
            ids = [encoding.ids for encoding in encodings]
        return [np.array(tokens, np.int32) for tokens in ids]

    def encode_joined(self, prompt: str, endings: Sequence[str]) -> tuple[Tokens, list[Tokens]]:
        """The tokens of `prompt`, and of `prompt + ending` for each ending, with BOS if due."""
        alone, *joined = map(self._with_bos, self.encode_with_endings(prompt, endings))
        return alone, joined

    def encode_with_endings(self, prompt: str, endings: Sequence[str]) -> list[Tokens]:
        """`encode` of the prompt, then of the prompt with each ending."""
        return self._encode_from_cut(prompt, endings) or self.encode(
            [prompt, *(prompt + ending for ending in endings)]
        )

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

    def _with_bos(self, tokens: Tokens) -> Tokens:
        if self.added_bos is None or (len(tokens) and tokens[0] == self.added_bos):
            return tokens
        return np.concatenate([[self.added_bos], tokens], dtype=np.int32)

    def _encode_from_cut(self, prompt: str, endings: Sequence[str]) -> list[Tokens] | None:
        """Tokenise only the prompt's last words again for each ending; None if that is unsafe.

        Tokens never span two of the pre-tokenizer's pieces. So where it splits between two
        words, and whole words follow, nothing appended can change the tokens before the split.
        """
        if self._backend is None or len(endings) < 2 or len(prompt) < _SHORTEST_WORTH_CUTTING:
            return None
        # Stay clear of any added token that an ending could complete.
        stop = max(0, len(prompt) - self._longest_added)
        gaps = list(_GAP_BETWEEN_WORDS.finditer(prompt, max(0, stop - _SEARCHED_FOR_A_CUT), stop))
        if len(gaps) < 2:
            return None
        cut = gaps[-2].start()
        _check_unicode(prompt)
        whole = self._backend.encode(prompt, add_special_tokens=False)
        before, after = whole.char_to_word(cut - 1), whole.char_to_word(cut + 1)
        if before is None or after is None or before == after:
            return None

        ids = np.array(whole.ids, np.int32)
        kept = ids[: whole.char_to_token(cut - 1) + 1]
        tail, *tails = self.encode([prompt[cut:] + ending for ending in ("", *endings)])
        # The tail must read the same without its context, and no ending may reach back to the cut.
        if not np.array_equal(tail, ids[len(kept) :]) or any(t[0] != tail[0] for t in tails):
            return None
        return [ids, *(np.concatenate([kept, tokens]) for tokens in tails)]


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and message.get("content") is not None


def _check_unicode(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RowError(f"bad text: {text[error.start]!a} is half of a surrogate pair") from None
