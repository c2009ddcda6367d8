"""The scoring rule: which tokens are a candidate's, and what comes before them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from prefixscore._engine.paths import Tokens, common_prefix
from prefixscore._errors import RowError
from prefixscore._text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class EncodedRow:
    """Each candidate's whole path, and where its own tokens start (at the end, if it has none)."""

    paths: list[Tokens]
    starts: list[int]
    warnings: tuple[str, ...] = ()

    @property
    def scorable(self) -> list[int]:
        """The candidates that have tokens."""
        return [index for index, start in enumerate(self.starts) if start < len(self.paths[index])]

    @property
    def earliest(self) -> int:
        return min(self.starts[index] for index in self.scorable)


def encode_text(tokenizer: Tokenizer, prompt: str, candidates: Sequence[str]) -> EncodedRow:
    alone, paths = tokenizer.encode_joined(prompt, candidates)
    return _opened(tokenizer, EncodedRow(paths, [common_prefix(alone, path) for path in paths]))


def join_ids(tokenizer: Tokenizer, prompt: Tokens, candidates: Sequence[Tokens]) -> EncodedRow:
    paths = [np.concatenate([prompt, candidate]) for candidate in candidates]
    return _opened(tokenizer, EncodedRow(paths, [len(prompt)] * len(paths)))


def fit_context(
    tokenizer: Tokenizer, row: EncodedRow, context: int | None, *, truncate: bool
) -> EncodedRow:
    """Refuse a row that is too long, or cut its prompt on the left, once for all candidates."""
    longest = max(map(len, row.paths))
    if context is None or longest <= context:
        return row
    sizes = f"too long: {longest} tokens, but the model's context is {context}"
    if not truncate:
        raise RowError(sizes)
    excess = longest - context
    kept = int(row.paths[row.scorable[0]][0] == tokenizer.opener)
    if row.earliest - excess < 1:
        raise RowError(f"{sizes}, and cutting the prompt would not be enough")
    return EncodedRow(
        [np.concatenate([path[:kept], path[kept + excess :]]) for path in row.paths],
        [start - excess for start in row.starts],
        (*row.warnings, f"truncated: {excess} tokens were cut from the start of the prompt"),
    )


def check_vocabulary(row: EncodedRow, size: int) -> None:
    if (highest := max(path.max(initial=0) for path in row.paths)) >= size:
        raise RowError(f"unknown token: id {highest} is outside the model's vocabulary of {size}")


def _opened(tokenizer: Tokenizer, row: EncodedRow) -> EncodedRow:
    """Make sure that every scored token has one before it."""
    if not row.scorable:
        raise RowError("empty candidates: no candidate has any tokens")
    if row.earliest > 0:
        return row
    if tokenizer.opener is None:
        raise RowError("no context: a candidate starts the text, and the model has no BOS or EOS")
    return replace(
        row,
        paths=[np.concatenate([[tokenizer.opener], path], dtype=np.int32) for path in row.paths],
        starts=[start + 1 for start in row.starts],
    )
