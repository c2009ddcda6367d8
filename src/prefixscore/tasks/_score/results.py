"""Scores as Python objects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore.tasks._score.ranking import ScoreRequest, rank_requests


@dataclass(frozen=True, slots=True)
class TokenScore:
    token: str
    token_id: int
    log_prob: float
    top_logprobs: "list[TokenScore] | None" = None
    """On request, the model's likeliest tokens in this place, best first."""


@dataclass(frozen=True, slots=True)
class CandidateScore:
    """One candidate's result. Scores are None if it has no tokens, or is outside the top k.

    With `top_k`, `probability` is None for all, since the sum over the row is not known.
    """

    log_prob: float | None
    length_normalized_log_prob: float | None
    num_tokens: int
    probability: float | None
    is_greedy: bool | None
    tokens: list[TokenScore] | None = None
    baseline_log_prob: float | None = None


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


def score_requests(model: Model, requests: Sequence[ScoreRequest]) -> list[Scores | RowError]:
    """Score the requests together. A row that fails gives its error as a value."""
    return [
        RowError(row["error"])
        if row["error"]
        else Scores([_candidate(**score) for score in row["scores"]], row["best"], row["warnings"])
        for row in rank_requests(model, requests).to_pylist()
    ]


def _candidate(tokens: list[dict[str, Any]] | None = None, **figures: Any) -> CandidateScore:
    return CandidateScore(**figures, tokens=_tokens(tokens))


def _tokens(listed: list[dict[str, Any]] | None) -> list[TokenScore] | None:
    if listed is None:
        return None
    return [
        TokenScore(t["token"], t["token_id"], t["log_prob"], _tokens(t.get("top_logprobs")))
        for t in listed
    ]
