"""The scoring rule: which tokens are a candidate's, and what comes before them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from numbers import Integral

import numpy as np

from prefixscore._engine.trie.fans import Fan, Limits
from prefixscore._engine.trie.pictures import Picture, numbered
from prefixscore._engine.trie.ragged import NO_TOKENS, Indices, Ragged, Tokens, common_prefix
from prefixscore._errors import RowError, each
from prefixscore._text.doubts import Doubts
from prefixscore._text.joins import Fork, Joins
from prefixscore._text.tokenizer import Tokenizer

NO_START = -1
_CHARACTERS_AT_ONCE = 1 << 19
_ROWS_AT_ONCE = 4096
_STEM_SPELT = 64  # tokens, among which a character that a candidate completes may begin


@dataclass(frozen=True, slots=True)
class TextRow:
    prompt: str
    candidates: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    dropped: int = 0
    """The characters that were cut from a huge text, before it was tokenised."""
    pictures: Sequence[Picture] = ()
    """The images that are written out in the prompt."""


@dataclass(frozen=True, slots=True, eq=False)
class EncodedRow:
    fan: Fan
    """It forks at the row's earliest start, and has a branch for each candidate with tokens."""
    starts: Indices
    """For each candidate, where its own tokens start in its branch, or `NO_START`."""
    texts: Sequence[str] = ()
    """The candidates, if they were given as text."""
    warnings: tuple[str, ...] = ()
    dropped: int = 0
    borrowed_opener: bool = False
    """Whether the stem is only a BOS or EOS, put there because nothing else comes first."""

    @property
    def fans(self) -> list[Fan]:
        return [self.fan]

    @property
    def size(self) -> int:
        return self.fan.size

    def spelt(self, tokenizer: Tokenizer, wanted: Iterable[bool]) -> Iterator[list[str]]:
        """For each wanted branch, the texts of its candidate's own tokens."""
        stem, has_tokens = self.fan.stem[-_STEM_SPELT:].tolist(), self.starts != NO_START
        own = zip(np.flatnonzero(has_tokens), self.fan.branches, strict=True)
        for index, branch in compress(own, wanted):
            tokens, start = branch.tolist(), self.starts[index]
            texts = tokenizer.speller.spell(tokens[start:], stem + tokens[:start])
            afresh = self.texts and not start and stem[-1] in tokenizer.special
            if (
                afresh
                and tokenizer.speller.adds_space
                and "".join(texts) == f" {self.texts[index]}"
            ):
                texts[0] = texts[0][1:]
            yield texts


@dataclass(frozen=True, slots=True)
class _Branching:
    """How a fork is scored: the tokens that all candidates still share, and the rest."""

    shared: Tokens
    branches: Ragged
    starts: Indices


def encode_for_model(
    tokenizer: Tokenizer,
    rows: Iterable[TextRow | EncodedRow | RowError],
    limits: Limits,
    *,
    cut: bool = False,
) -> Iterator[EncodedRow | RowError]:
    """Tokenise the rows, and refuse those that the model cannot read or `cut` their prompts."""
    bounded = each(lambda row: bound(tokenizer, row, limits.context, cut=cut), rows)
    return each(
        lambda row: fit_model(tokenizer, row, limits, cut=cut), encode_rows(tokenizer, bounded)
    )


def encode_rows(
    tokenizer: Tokenizer, rows: Iterable[TextRow | EncodedRow | RowError]
) -> Iterator[EncodedRow | RowError]:
    """Tokenise the rows of text, many at a time. The others keep their places."""
    joins, waiting = Joins(tokenizer), []
    for row in rows:
        try:
            if isinstance(row, TextRow):
                joins.add(row.prompt, row.candidates)
        except RowError as error:
            row = error
        waiting.append(row)
        is_full = joins.characters >= _CHARACTERS_AT_ONCE or len(waiting) >= _ROWS_AT_ONCE
        if is_full or (isinstance(row, TextRow) and row.pictures):  # whose pixels take megabytes
            yield from _encode_together(tokenizer, joins, waiting)
            joins, waiting = Joins(tokenizer), []
    yield from _encode_together(tokenizer, joins, waiting)


def text_row(pair: tuple[str, Sequence[str]]) -> TextRow:
    prompt, candidates = pair
    is_list = isinstance(candidates, list | tuple)
    if not (is_list and all(isinstance(text, str) for text in (prompt, *candidates))):
        raise RowError("bad text: expected a prompt and a list of candidates, all of them text")
    if not candidates:
        raise RowError("no candidates")
    return TextRow(prompt, tuple(candidates))


def is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def token_ids(value: object, complaint: str) -> Tokens:
    if not isinstance(value, list | tuple):
        raise RowError(complaint)
    if set(map(type, value)) != {int} and not all(map(is_integer, value)):
        raise RowError(complaint)
    if value and not 0 <= min(value) <= max(value) < 2**31:
        raise RowError(f"unknown token: ids run from {min(value)} to {max(value)}")
    return np.array(value, np.int32)


def join_ids(tokenizer: Tokenizer, prompt: Tokens, candidates: Sequence[Tokens]) -> EncodedRow:
    branching = _branching(Fork(NO_TOKENS, Ragged.of(candidates)))
    return EncodedRow(_opened(tokenizer, prompt, branching), branching.starts)


def bound(
    tokenizer: Tokenizer, row: TextRow | EncodedRow, context: int | None, *, cut: bool
) -> TextRow | EncodedRow:
    """Deal with a huge text before it is tokenised."""
    if isinstance(row, EncodedRow):
        return row
    longest = max(row.candidates, key=len)
    tokenizer.refuse_huge(longest, context, f"candidate {row.candidates.index(longest)}")
    if not cut or row.pictures:
        tokenizer.refuse_huge(row.prompt, context, "the prompt")
    elif found := tokenizer.excess(row.prompt, context, at_end=True):
        opener = "" if tokenizer.opener is None else tokenizer.speller.alone(tokenizer.opener)
        kept = (opener if row.prompt.startswith(opener) else "") + row.prompt[-found[0] :]
        return replace(row, prompt=kept, dropped=len(row.prompt) - len(kept))
    return row


def fit_model(tokenizer: Tokenizer, row: EncodedRow, limits: Limits, *, cut: bool) -> EncodedRow:
    """Refuse a row that the model cannot read, or cut its prompt on the left, once for all."""
    stem, longest, context = row.fan.stem, row.fan.longest, limits.context
    if context and longest > context:
        sizes = f"too long: {longest} tokens, but the model's context is {context}"
        excess = longest - context
        kept = common_prefix(stem, tokenizer.opening) or int(stem[0] == tokenizer.opener)
        candidate = np.flatnonzero(row.starts != NO_START)[row.fan.branches.lengths.argmax()]
        culprit = f" (candidate {candidate})"
        if not cut:
            raise RowError(sizes + culprit * (len(stem) < context and len(row.starts) > 1))
        if excess > len(stem) - max(kept, 1):
            raise RowError(f"{sizes}, and cutting the prompt would not be enough{culprit}")
        if stem[kept : kept + excess].min() < 0:
            raise RowError(f"{sizes}, and cutting the prompt would cut an image")
        fan = replace(row.fan, stem=np.concatenate([stem[:kept], stem[kept + excess :]]))
        earlier = f"{row.dropped} characters and " if row.dropped else ""
        warning = f"truncated: {earlier}{excess} tokens were cut from the start of the prompt"
        row = replace(row, fan=fan, warnings=(*row.warnings, warning))
    check_tokens(row.fan, limits)
    return row


def check_length(tokens: int, context: int | None, subject: str = "") -> None:
    if context and tokens > context:
        raise RowError(f"too long: {subject}{tokens} tokens, but the model's context is {context}")


def check_tokens(fan: Fan, limits: Limits) -> None:
    highest = max(fan.stem.max(), fan.branches.highest)
    check_vocabulary(highest, limits)
    if limits.placeholders and highest >= limits.placeholders[0]:
        tokens = np.concatenate([fan.stem, fan.branches.values])
        if len(found := tokens[np.isin(tokens, limits.placeholders)]):
            raise RowError(
                f"media placeholder: token {found[0]} stands for an image, a video or a sound, "
                "and only text can be scored"
            )


def check_vocabulary(highest: int, limits: Limits) -> None:
    if (size := limits.vocabulary) and highest >= size:
        raise RowError(f"unknown token: id {highest} is outside the model's vocabulary of {size}")


def _encode_together(
    tokenizer: Tokenizer, joins: Joins, rows: list[TextRow | EncodedRow | RowError]
) -> Iterator[EncodedRow | RowError]:
    joined = iter(joins)
    branchings: dict[Fork, tuple[_Branching, Doubts]] = {}

    def encode(row: TextRow | EncodedRow) -> EncodedRow:
        if isinstance(row, EncodedRow):
            return row
        start, fork = next(joined)
        if len(start) >= len(tokenizer.opening):
            start = tokenizer.with_bos(start)
        else:  # any one of the texts may spell the opening tokens out
            alone, *paths = (
                tokenizer.with_bos(np.append(start, rest)) for rest in (fork.alone, *fork.joined)
            )
            start, fork = NO_TOKENS, Fork(alone, Ragged.of(paths))
        if fork not in branchings:
            branching = _branching(fork)
            texts = list(compress(row.candidates, branching.starts != NO_START))
            branchings[fork] = branching, Doubts(tokenizer, texts, branching.branches)
        branching, doubts = branchings[fork]
        fan, warnings = _opened(tokenizer, start, branching), doubts.after(row.prompt)
        if row.pictures:
            fan = Fan(numbered(fan.stem, row.pictures), fan.branches, pictures=row.pictures)
        borrowed = not (len(start) or len(branching.shared))
        return EncodedRow(
            fan, branching.starts, row.candidates, row.warnings + warnings, row.dropped, borrowed
        )

    return each(encode, rows)


def _branching(fork: Fork) -> _Branching:
    joined = fork.joined
    if not len(fork.alone) and joined.lengths.all():  # the usual case, with nothing to move
        return _Branching(NO_TOKENS, joined, np.zeros(len(joined), np.int64))
    starts = joined.shared_with(fork.alone)
    scorable = starts < joined.lengths
    if not scorable.any():
        raise RowError("empty candidates: no candidate has any tokens")
    earliest = int(starts[scorable].min())
    branches = joined.take(np.flatnonzero(scorable), skip=earliest)
    starts = np.where(scorable, starts - earliest, NO_START)
    return _Branching(fork.alone[:earliest], branches, starts)


def _opened(tokenizer: Tokenizer, start: Tokens, branching: _Branching) -> Fan:
    """The row's fan, in which every scored token has one before it."""
    stem = np.concatenate([start, branching.shared]) if len(branching.shared) else start
    if len(stem):
        return Fan(stem, branching.branches)
    if tokenizer.opener is None:
        raise RowError("no context: a candidate starts the text, and the model has no BOS or EOS")
    return Fan(np.array([tokenizer.opener], np.int32), branching.branches)
