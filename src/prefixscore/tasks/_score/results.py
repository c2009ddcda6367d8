"""Scores as Python objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, overload

from prefixscore._table.task import Result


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
    consistency: float | None = None
    """With `rotations`, the share of the orders that agree with `best`."""

    @overload
    def __getitem__(self, index: int) -> CandidateScore: ...
    @overload
    def __getitem__(self, index: slice) -> list[CandidateScore]: ...
    def __getitem__(self, index: int | slice) -> CandidateScore | list[CandidateScore]:
        return self.candidates[index]

    def __len__(self) -> int:
        return len(self.candidates)


def scores_of(result: Result) -> Scores:
    candidates = [
        CandidateScore(**s | {"tokens": _tokens(s.get("tokens"))}) for s in result["scores"]
    ]
    return Scores(candidates, result["best"], result["warnings"], result.get("consistency"))


def _tokens(listed: list[dict[str, Any]] | None) -> list[TokenScore] | None:
    if listed is None:
        return None
    return [
        TokenScore(t["token"], t["token_id"], t["log_prob"], _tokens(t.get("top_logprobs")))
        for t in listed
    ]
