"""Tokenising prompts with their endings, many rows at a time, and no piece of text twice."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prefixscore._engine.trie.ragged import Ragged, Tokens
from prefixscore._text.tokenizer import Tokenizer, check_unicode


@dataclass(frozen=True, eq=False)
class Fork:
    """What follows the settled start of a prompt. Rows that end alike get the same object."""

    alone: Tokens
    """The rest of the prompt."""
    joined: Ragged
    """The rest of the prompt with each ending, tokenised as one text."""


@dataclass(frozen=True, eq=False)
class _Forking:
    tail: str
    texts: list[str]
    opens_the_text: bool


class Joins:
    """Add rows, then iterate. For each row, `start + fork.alone` are the tokens of its prompt, and
    `start + fork.joined[i]` those of `prompt + endings[i]`. No special token is added."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._cuts = tokenizer, tokenizer.cuts
        self._rows: list[tuple[list[str], _Forking]] = []
        self._first: set[str] = set()
        self._later: set[str] = set()
        self._forkings: dict[tuple[str, bool, tuple[str, ...]], _Forking] = {}
        self._clean_joins: dict[tuple[str, tuple[str, ...]], bool] = {}
        self.characters = 0
        """About how much text is waiting."""

    def add(self, prompt: str, endings: tuple[str, ...]) -> None:
        check_unicode(prompt)
        pieces, tail = self._split(prompt, endings)
        key = tail, not pieces, endings
        if (forking := self._forkings.get(key)) is None:
            check_unicode("".join(endings))
            forking = _Forking(tail, list(map(tail.__add__, endings)), not pieces)
            self._forkings[key] = forking
            (self._later if pieces else self._first).update([tail], forking.texts)
            self.characters += sum(map(len, forking.texts))
        self._first.update(pieces[:1])
        self._later.update(pieces[1:])
        self._rows.append((pieces, forking))
        self.characters += len(prompt)

    def __iter__(self) -> Iterator[tuple[Tokens, Fork]]:
        # Tokens are held as bytes here, which join and compare far faster than small arrays.
        anchor = self._cuts.anchor if self._cuts else ""
        texts = [anchor, *self._first, *map(anchor.__add__, self._later)]
        of_anchor, *encoded = (array("i", ids).tobytes() for ids in self._tokenizer.ids(texts))
        first = dict(zip(self._first, encoded, strict=False))
        later = {
            text: tokens[len(of_anchor) :]
            for text, tokens in zip(self._later, encoded[len(first) :], strict=True)
        }
        forks = {f: _fork(f, first if f.opens_the_text else later) for f in self._forkings.values()}
        for pieces, forking in self._rows:
            settled, fork = forks[forking]
            start = [*map(first.__getitem__, pieces[:1]), *map(later.__getitem__, pieces[1:])]
            yield np.frombuffer(b"".join([*start, settled]), np.int32), fork

    def _split(self, prompt: str, endings: tuple[str, ...]) -> tuple[list[str], str]:
        """The pieces that no ending can change, and the rest of the prompt."""
        if not self._cuts:
            return [], prompt
        pieces, join = self._cuts.pieces(prompt), (prompt[-1:], endings)
        if (clean := self._clean_joins.get(join)) is None:
            clean = self._clean_joins[join] = bool(prompt) and self._cuts.all_between(*join)
        if clean:
            return pieces, ""
        last = pieces.pop()
        cut = self._cuts.last(last)
        return [*pieces, last[:cut]] if cut else pieces, last[cut:]


def whole_tokens(tokenizer: Tokenizer, text: str) -> Tokens:
    """A text of any length. It is tokenised in pieces, which takes far less memory."""
    joins = Joins(tokenizer)
    joins.add(text, ("",))
    [(start, fork)] = joins
    return np.append(start, fork.alone)


def _fork(forking: _Forking, tokens: dict[str, bytes]) -> tuple[bytes, Fork]:
    """The tail's tokens, if no ending changes them, and the fork after those."""
    settled, alone = b"", tokens[forking.tail]
    joined = list(map(tokens.__getitem__, forking.texts))
    if alone and all(path.startswith(alone) for path in joined):
        settled, alone, joined = alone, b"", [path[len(alone) :] for path in joined]
    lengths = np.array([len(path) // 4 for path in joined], np.int64)
    ragged = Ragged(np.frombuffer(b"".join(joined), np.int32), lengths)
    return settled, Fork(np.frombuffer(alone, np.int32), ragged)
