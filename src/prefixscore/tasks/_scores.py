"""Scoring encoded rows, and the objects that hold the results."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, overload

import numpy as np

from prefixscore._engine.paths import Path, PathScores
from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._text.rule import EncodedRow

Normalize = Literal["token", "char"]


@dataclass(frozen=True, slots=True)
class TokenScore:
    token: str
    token_id: int
    log_prob: float


@dataclass(frozen=True, slots=True)
class CandidateScore:
    """One candidate's result. Scores are None if it has no tokens, or is outside the top k."""

    log_prob: float | None
    length_normalized_log_prob: float | None
    num_tokens: int
    probability: float | None
    is_greedy: bool | None
    tokens: list[TokenScore] | None = None


@dataclass(frozen=True)
class Scores(Sequence[CandidateScore]):
    """A row's results, in the candidates' order."""

    candidates: list[CandidateScore]
    best: int
    warnings: list[str]

    @overload
    def __getitem__(self, index: int) -> CandidateScore: ...
    @overload
    def __getitem__(self, index: slice) -> list[CandidateScore]: ...
    def __getitem__(self, index: int | slice) -> CandidateScore | list[CandidateScore]:
        return self.candidates[index]

    def __iter__(self) -> Iterator[CandidateScore]:
        return iter(self.candidates)

    def __len__(self) -> int:
        return len(self.candidates)


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """An encoded row with its own options, so that unlike requests can share one forest."""

    row: EncodedRow
    token_logprobs: bool = False
    top_k: int | None = None
    normalize: Normalize | None = None
    characters: Sequence[int] = ()
    """Each candidate's length, for `normalize="char"`."""

    @property
    def size(self) -> int:
        return sum(map(len, self.row.paths))


def score_requests(model: Model, requests: Sequence[ScoreRequest]) -> list[Scores | RowError]:
    """Score the requests together. A row that fails gives its error as a value."""
    paths = [_paths(request.row) for request in requests]
    keep = {i: r.top_k for i, r in enumerate(requests) if r.top_k and r.top_k < len(paths[i])}
    searched = iter(model.engine.best_log_probs([paths[i] for i in keep], list(keep.values())))
    in_full = [path for index, row in enumerate(paths) if index not in keep for path in row]
    scored = iter(model.engine.log_probs(in_full))
    return [
        _shape(model, request, next(searched) if i in keep else [next(scored) for _ in paths[i]])
        for i, request in enumerate(requests)
    ]


def _paths(row: EncodedRow) -> list[Path]:
    # All are read from the earliest start, so that their totals can be compared.
    earliest = row.earliest
    return [Path(row.paths[index], earliest) for index in row.scorable]


def _shape(
    model: Model, request: ScoreRequest, results: Sequence[PathScores | None]
) -> Scores | RowError:
    row, earliest = request.row, request.row.earliest
    found = {index: r for index, r in zip(row.scorable, results, strict=True) if r is not None}
    totals = {index: _total(request, index, result) for index, result in found.items()}
    if not np.isfinite(list(totals.values())).all():
        return RowError("non-finite score: the model gave NaN or infinity; try --dtype float32")

    ranked = sorted(totals, key=lambda index: -totals[index])[: request.top_k]
    weights = np.exp([totals[index] - totals[ranked[0]] for index in ranked])
    probabilities = dict(zip(ranked, (weights / weights.sum()).tolist(), strict=True))

    candidates = []
    for index, (path, start) in enumerate(zip(row.paths, row.starts, strict=True)):
        count = len(path) - start
        if index not in probabilities:
            no_tokens: list[TokenScore] | None = (
                [] if request.token_logprobs and not count else None
            )
            candidates.append(
                CandidateScore(None, None, count, None if count else 0.0, None, no_tokens)
            )
            continue
        own = found[index].log_probs[start - earliest :].tolist()
        tokens = None
        if request.token_logprobs:
            ids = path[start:].tolist()
            tokens = list(map(TokenScore, model.tokenizer.decode_each(ids), ids, own))
        greedy = bool(found[index].greedy[start - earliest :].all())
        candidates.append(
            CandidateScore(sum(own), sum(own) / count, count, probabilities[index], greedy, tokens)
        )

    warnings = list(row.warnings)
    if any(row.starts[index] != earliest for index in row.scorable):
        warnings.append(
            "starts differ: a token spans the end of the prompt, so probability and best "
            "compare totals from the earliest start"
        )
    return Scores(candidates, ranked[0], warnings)


def _total(request: ScoreRequest, index: int, result: PathScores) -> float:
    total = sum(result.log_probs.tolist())
    if request.normalize == "token":
        return total / len(result.log_probs)
    return total / request.characters[index] if request.normalize == "char" else total
