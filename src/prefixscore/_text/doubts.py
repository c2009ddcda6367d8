"""Warnings for candidates whose result is probably not what was meant."""

from collections.abc import Sequence

import numpy as np

from prefixscore._engine.trie.ragged import Ragged
from prefixscore._text.tokenizer import Tokenizer


class Doubts:
    """Worked out once for all the rows that have these candidates, tokenised as `branches`."""

    def __init__(self, tokenizer: Tokenizer, texts: Sequence[str], branches: Ragged) -> None:
        self._always = (*_unknown(tokenizer, texts, branches), *_same_tokens(texts, branches))
        self._spaced = next((text for text in texts if text.startswith(" ")), None)
        self._twice_spaced = next((text for text in texts if text.startswith("  ")), None)

    def after(self, prompt: str) -> tuple[str, ...]:
        doubled = self._spaced if prompt.endswith(" ") else self._twice_spaced
        if doubled is None or prompt[-1:] in "\n":  # a line may well be indented
            return self._always
        join = prompt[-20:] + doubled[:20]
        return (*self._always, f"doubled space: the prompt and a candidate join as {join!r}")


def _unknown(tokenizer: Tokenizer, texts: Sequence[str], branches: Ragged) -> list[str]:
    if tokenizer.unknown is None or tokenizer.unknown not in branches.values:
        return []
    place = np.argmax(branches.values == tokenizer.unknown)
    text = texts[int(np.searchsorted(branches.offsets, place, side="right")) - 1]
    return [f"unknown token: the tokenizer cannot spell all of {text!r:.60}"]


def _same_tokens(texts: Sequence[str], branches: Ragged) -> list[str]:
    if len(texts) < 2:
        return []
    tokens, edges = branches.values.tobytes(), (branches.offsets * 4).tolist()
    first_with: dict[bytes, str] = {}
    for text, start, stop in zip(texts, edges, edges[1:], strict=False):
        if (first := first_with.setdefault(tokens[start:stop], text)) != text:
            return [f"same tokens: the model cannot tell {first!r:.60} from {text!r:.60}"]
    return []
