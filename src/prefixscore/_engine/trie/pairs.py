"""What an encoder reads."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import Tokens


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Pair(Fan):
    """One path that holds two texts. It is a fan, so that it is sized and shown as others are."""

    types: np.ndarray
    """For each token, the segment that the tokenizer puts it in."""

    @staticmethod
    def of(tokens: Tokens, types: Sequence[int] | None = None) -> "Pair":
        path = Fan.to_last(tokens)
        own = np.zeros(len(tokens), np.int8) if types is None else np.array(types, np.int8)
        return Pair(path.stem, path.branches, types=own)

    @property
    def tokens(self) -> Tokens:
        return self.paths()[0]
