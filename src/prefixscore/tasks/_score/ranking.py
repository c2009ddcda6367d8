"""From the engine's numbers to the columns of many rows at once, with no loop over candidates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import BranchScores, Contest, Fan, branch_counts
from prefixscore._engine.trie.ragged import Flags, Indices, Ragged, offsets_of, spans
from prefixscore._errors import not_finite
from prefixscore._labels.asking.baseline import baseline_totals
from prefixscore._labels.asking.orders import CONSISTENCY, Asked, consistency, score_orders
from prefixscore._model import Model
from prefixscore._text.nesting import nested_pairs, separate_totals
from prefixscore._text.rule import NO_START, EncodedRow

Normalize = Literal["token", "char"]

_STARTS_DIFFER = (
    "starts differ: a token spans the end of the prompt, so probability and best "
    "compare totals from the earliest start"
)
_HEAD_START = 1e9  # in nats; no total is this low
_TOKEN = {"token": pa.string(), "token_id": pa.int32(), "log_prob": pa.float64()}
_SCORE = {
    "log_prob": pa.float64(),
    "length_normalized_log_prob": pa.float64(),
    "num_tokens": pa.int32(),
    "probability": pa.float64(),
    "is_greedy": pa.bool_(),
}


@dataclass(frozen=True, slots=True)
class ScoreRequest:
    """An encoded row with its own options, so that unlike requests can share one forest."""

    question: Asked
    token_logprobs: bool = False
    top_k: int | None = None
    normalize: Normalize | None = None
    top_logprobs: int = 0
    labels: Sequence[object] = ()
    """The candidates as they were given, unless they are token ids."""
    rotates: bool = False

    @property
    def row(self) -> EncodedRow:
        return self.question.row

    @property
    def asked(self) -> list[Asked]:
        return [self.question]

    @property
    def size(self) -> int:
        return self.question.size

    @property
    def fans(self) -> list[Fan]:
        return self.question.fans

    @property
    def ranks_events(self) -> bool:
        """Whether it ranks by probabilities, which a candidate shares with those that extend it."""
        return not (self.normalize or self.question.has_baseline)

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.row.warnings


def score_type(*, tokens: bool, top: bool, baseline: bool) -> pa.StructType:
    fields = _SCORE | ({"baseline_log_prob": pa.float64()} if baseline else {})
    token = _TOKEN | ({"top_logprobs": pa.list_(pa.struct(_TOKEN))} if top else {})
    return pa.struct(fields | ({"tokens": pa.list_(pa.struct(token))} if tokens else {}))


def rank_requests(model: Model, requests: Sequence[ScoreRequest]) -> pa.Table:
    """Score the requests together. Gives each one's row of results."""
    _ = model.engine  # loading it measures the drift
    drift, asked = model.drift.token, [request.question for request in requests]
    by_order = baseline_totals(model, asked)
    baselines = [None if own is None else own.mean(0) for own in by_order]
    entries = [_entry(*both, drift) for both in zip(requests, baselines, strict=True)]
    top = max(request.top_logprobs for request in requests)
    found, totals = score_orders(model, asked, entries, top)
    with np.errstate(all="ignore"):  # a row with a non-finite total gets an error
        ranking = _Ranking(requests, found, baselines)
        structs = _structs(model, requests, ranking)
    failed = ranking.failed
    scores = pa.ListArray.from_arrays(
        offsets_of(ranking.candidate_counts), structs, mask=pa.array(failed)
    )

    warnings = [request.row.warnings for request in requests]
    for row in np.unique(ranking.row[ranking.starts > 0]):
        warnings[row] += (_STARTS_DIFFER,)
    for row, gap, doubt in ranking.close_calls(drift):
        warnings[row] += (model.drift.warning(gap, doubt),)
    for row in np.flatnonzero(failed):
        warnings[row] = ()
    labels = [
        str(request.labels[best]) if request.labels and not bad else None
        for request, best, bad in zip(requests, ranking.best, failed, strict=True)
    ]
    agreeing = [
        consistency(totals.get(row), by_order[row]) if request.rotates and not failed[row] else None
        for row, request in enumerate(requests)
    ]
    return pa.table(
        {
            "scores": scores,
            "best": pa.array(ranking.best, pa.int32(), mask=failed),
            "best_candidate": pa.array(labels, pa.string()),
            CONSISTENCY: pa.array(agreeing, pa.float64()),
            "warnings": pa.array(warnings, pa.list_(pa.string())),
            "error": pa.array([str(not_finite()) if bad else None for bad in failed], pa.string()),
        }
    )


def _entry(request: ScoreRequest, baseline: np.ndarray | None, drift: float) -> Fan | Contest:
    fan, keep, handicaps = request.row.fan, request.top_k, baseline
    if not keep:
        return fan
    if request.ranks_events and len(nested := np.unique(nested_pairs(fan.branches))):
        # What the shorter one keeps is known only when both are whole, so neither is ruled out.
        keep, handicaps = keep + len(nested), np.zeros(len(fan.branches))
        handicaps[nested] = -_HEAD_START
    if keep >= len(fan.branches):
        return fan
    return Contest(fan, keep, drift * (2 * fan.branches.longest) ** 0.5, handicaps)


class _Ranking:
    """Unless named otherwise, an array has a value for each branch of all the requests."""

    def __init__(
        self,
        requests: Sequence[ScoreRequest],
        found: BranchScores,
        baselines: Sequence[np.ndarray | None],
    ) -> None:
        self.found, rows = found, [request.row for request in requests]
        self.candidate_counts = np.array([len(row.starts) for row in rows])
        starts = np.concatenate([row.starts for row in rows])
        self.has_tokens: Flags = starts != NO_START
        """For each candidate."""
        self.starts: Indices = starts[self.has_tokens]
        self._counts = branch_counts([row.fan for row in rows])
        self._firsts = offsets_of(self._counts)[:-1]
        self.row = np.repeat(np.arange(len(rows)), self._counts)

        self._divisors = self._divisors_of(requests)
        self.baselines = np.zeros(len(self.row))
        for first, baseline in zip(self._firsts, baselines, strict=True):
            if baseline is not None:
                self.baselines[first : first + len(baseline)] = baseline
        events = np.repeat([request.ranks_events for request in requests], self._counts)
        totals = np.where(events, separate_totals([row.fan for row in rows], found), found.totals())
        totals = (totals - self.baselines) / self._divisors
        self.failed = ~np.logical_and.reduceat(np.isfinite(totals), self._firsts)
        """For each request."""
        self._totals = np.where(found.finished, totals, -np.inf)
        self._order = np.lexsort((-self._totals, self.row))  # stable, so a tie goes to the first
        place = np.empty_like(self._order)
        place[self._order] = np.arange(len(place)) - self._firsts[self.row]
        keep = [min(request.top_k or len(place), len(place)) for request in requests]
        self.kept = place < np.repeat(keep, self._counts)

        winners = self._order[self._firsts]
        weights = np.exp(self._totals - self._totals[winners][self.row])
        self.probability = weights / np.add.reduceat(weights, self._firsts)[self.row]
        self.best = (
            np.flatnonzero(self.has_tokens)[winners] - offsets_of(self.candidate_counts)[:-1]
        )
        """For each request."""

    def close_calls(self, drift: float) -> list[tuple[int, float, float]]:
        """Each row whose two best are within their drift of each other, with those two figures."""
        rows = np.flatnonzero((self._counts > 1) & ~self.failed)
        first, second = (self._order[self._firsts[rows] + place] for place in (0, 1))
        gaps = self._totals[first] - self._totals[second]
        variances = self.found.lengths / self._divisors**2  # tokens err independently
        doubts = drift * np.sqrt(variances[first] + variances[second])
        close = gaps < doubts
        return list(zip(rows[close], gaps[close], doubts[close], strict=True))

    def by_candidate(self, values: np.ndarray) -> np.ndarray:
        """With zeros for the candidates that have no tokens."""
        spread = np.zeros(len(self.has_tokens), values.dtype)
        spread[self.has_tokens] = values
        return spread

    def _divisors_of(self, requests: Sequence[ScoreRequest]) -> np.ndarray:
        divisors = np.ones(len(self.row))
        for request, first, count in zip(requests, self._firsts, self._counts, strict=True):
            if request.normalize == "token":
                divisors[first : first + count] = request.row.fan.branches.lengths
            elif request.normalize == "char":
                characters = np.array([len(t.strip() or t) for t in map(str, request.labels)])
                divisors[first : first + count] = characters[request.row.starts != NO_START]
        return divisors


def _token_texts(model: Model, requests: Sequence[ScoreRequest], listed: Flags) -> pa.Array:
    """The text of each own token of the `listed` branches."""
    texts, wanted = [], iter(listed)
    for request in requests:
        spelt = request.row.spelt(
            model.tokenizer, list(islice(wanted, len(request.row.fan.branches)))
        )
        texts += [text for candidate in spelt for text in candidate]
    return pa.array(texts, pa.string())


def _structs(model: Model, requests: Sequence[ScoreRequest], ranking: _Ranking) -> pa.Array:
    """A struct for each candidate. Its figures are over its own tokens."""
    found, spread = ranking.found, ranking.by_candidate
    counts = found.lengths - ranking.starts
    own, firsts = spans(found.offsets[:-1] + ranking.starts, counts), offsets_of(counts)[:-1]
    log_prob = np.add.reduceat(found.log_probs[own], firsts)
    unscored = ~spread(ranking.kept)
    ruled_out = unscored & ranking.has_tokens
    has_top_k = np.repeat([bool(request.top_k) for request in requests], ranking.candidate_counts)
    fields = [
        pa.array(spread(log_prob), mask=unscored),
        pa.array(spread(log_prob / counts), mask=unscored),
        pa.array(spread(counts), pa.int32()),
        pa.array(spread(ranking.probability), mask=has_top_k),
        pa.array(spread(np.logical_and.reduceat(found.greedy[own], firsts)), mask=unscored),
    ]
    has_baseline = np.array([request.question.has_baseline for request in requests])
    if baseline := bool(has_baseline.any()):
        lacks = np.repeat(~has_baseline, ranking.candidate_counts)
        fields.append(pa.array(spread(ranking.baselines), mask=lacks | ~ranking.has_tokens))
    wanted = np.array([request.token_logprobs for request in requests])
    if wanted.any():
        listed = ranking.kept & wanted[ranking.row]
        own = own[np.repeat(listed, counts)]
        ids = Ragged.joined([request.row.fan.branches for request in requests]).values[own]
        columns = [_token_texts(model, requests, listed), ids, found.log_probs[own]]
        if found.top.size:
            asked = np.array([request.top_logprobs for request in requests])[ranking.row]
            columns.append(_likeliest(model, found.top[own], np.repeat(asked, counts * listed)))
        tokens = pa.StructArray.from_arrays(columns, [*_TOKEN, "top_logprobs"][: len(columns)])
        absent = pa.array(ruled_out | ~np.repeat(wanted, ranking.candidate_counts))
        offsets = offsets_of(spread(counts * listed))
        fields.append(pa.ListArray.from_arrays(offsets, tokens, mask=absent))
    kind = score_type(tokens=bool(wanted.any()), top=bool(found.top.size), baseline=baseline)
    return pa.StructArray.from_arrays(fields, fields=list(kind))


def _likeliest(model: Model, top: np.ndarray, counts: Indices) -> pa.Array:
    """For each token, the first `counts` of the likeliest in its place; null where that is 0."""
    log_probs, ids = top.transpose(1, 0, 2)[:, np.arange(top.shape[2]) < counts[:, None]]
    distinct, which = np.unique(ids.astype(np.int32), return_inverse=True)
    texts = pa.array(map(model.tokenizer.speller.name, distinct.tolist()), pa.string())
    tokens = pa.StructArray.from_arrays([texts.take(which), distinct[which], log_probs], [*_TOKEN])
    return pa.ListArray.from_arrays(offsets_of(counts), tokens, mask=pa.array(counts == 0))
