"""A text's words, which are its runs of non-space characters, and the tokens that count in each."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefixscore._text.tokenizer import Tokenizer

_WORD = re.compile(r"\S+")
_CHARACTERS_AT_ONCE = 1 << 15


@dataclass(frozen=True, slots=True, eq=False)
class Words:
    text: str
    spans: np.ndarray
    """[words, 2]: where each starts and ends in the text."""
    owners: np.ndarray
    """For each scored token, its word. White space counts in the next word, or else in the last."""
    warnings: tuple[str, ...]

    @staticmethod
    def of(tokenizer: Tokenizer, text: str, scored: int) -> "Words":
        """The text's last `scored` tokens are scored. Any others spell out the opening ones."""
        spans = np.array([word.span() for word in _WORD.finditer(text)], np.int64).reshape(-1, 2)
        if not len(spans):
            return Words(text, spans, spans[:, 0], ("no words: the text is all white space",))
        starts, ends = _token_spans(tokenizer, text)[-scored:].T
        owners = np.minimum(np.searchsorted(spans[:, 1], starts, "right"), len(spans) - 1)
        crossing = int((np.searchsorted(spans[:, 0], ends) - 1 > owners).sum())
        warning = f"tokens span words: {crossing} of them, each of which counts in its first word"
        return Words(text, spans, owners, (warning,) * bool(crossing))

    def surprisals(self, log_probs: np.ndarray) -> list[dict[str, Any]]:
        """From the log-probability of each scored token."""
        if not len(self.spans):
            return []
        sums = np.bincount(self.owners, -log_probs, len(self.spans)).tolist()
        return [
            {"text": self.text[start:end], "start": start, "surprisal": surprisal}
            for (start, end), surprisal in zip(self.spans.tolist(), sums, strict=True)
        ]


def _token_spans(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """[tokens, 2]. A long text is tokenised in pieces, which takes far less memory."""
    backend, cuts, found, at = tokenizer.hf.backend_tokenizer, tokenizer.cuts, [], 0
    while at < len(text):
        piece, anchor = text[at : at + _CHARACTERS_AT_ONCE], cuts.anchor if cuts and at else ""
        cut = cuts.last(piece) if cuts and at + len(piece) < len(text) else 0
        piece = piece[:cut] if cut else text[at:]
        before, own = backend.encode_batch([anchor, anchor + piece], add_special_tokens=False)
        spans = np.array(own.offsets[len(before) :], np.int64).reshape(-1, 2)
        found.append(spans + at - len(anchor))
        at += len(piece)
    return np.concatenate(found)
