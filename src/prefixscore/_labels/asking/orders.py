"""One question in each order of its options: as text, as tokens, and as one result."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, tee

import numpy as np

from prefixscore._engine.trie.fans import BranchScores, Contest, Fan, branch_counts
from prefixscore._engine.trie.ragged import offsets_of
from prefixscore._errors import RowError, each, or_raise
from prefixscore._model import Model
from prefixscore._text.rule import NO_START, EncodedRow, TextRow, encode_for_model

CONSISTENCY = "consistency"


@dataclass(frozen=True, slots=True)
class Posed:
    """In every order, the candidates stand in their own places. Only their letters move."""

    orders: Sequence[TextRow | EncodedRow]
    baselines: Sequence[TextRow | EncodedRow] = ()
    """For each order, the same candidates after another prompt."""
    means: Sequence[float] = ()
    """Or else the sample baseline, for each candidate that has tokens."""


@dataclass(frozen=True, slots=True)
class Asked:
    """A `Posed` as tokens."""

    orders: Sequence[EncodedRow]
    baselines: Sequence[Fan] = ()
    means: Sequence[float] = ()

    @property
    def row(self) -> EncodedRow:
        return self.orders[0]

    @property
    def has_baseline(self) -> bool:
        return bool(self.baselines or self.means)

    @property
    def fans(self) -> list[Fan]:
        return [*(order.fan for order in self.orders), *self.baselines]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)


def encode_posed(
    model: Model, questions: Iterable[Posed | RowError], *, cut: bool = False
) -> Iterator[Asked | RowError]:
    questions, again = tee(questions)
    good = (posed for posed in again if not isinstance(posed, RowError))
    texts = (text for posed in good for text in (*posed.orders, *posed.baselines))
    encoded = encode_for_model(model.tokenizer, texts, model.limits, cut=cut)

    def asked(posed: Posed) -> Asked:
        count = len(posed.orders)
        outcomes = list(islice(encoded, count + len(posed.baselines)))
        first, *others = rows = list(map(or_raise, outcomes))
        if any(((row.starts == NO_START) != (first.starts == NO_START)).any() for row in others):
            raise RowError("bad baseline: a candidate has tokens after only one of the prompts")
        if count > 1:  # a mean over several letters has no tokens of its own, so it counts them all
            rows[0] = replace(first, starts=np.where(first.starts == NO_START, NO_START, 0))
        return Asked(rows[:count], [row.fan for row in rows[count:]], posed.means)

    return each(asked, questions)


def score_orders(
    model: Model, asked: Sequence[Asked], firsts: Sequence[Fan | Contest] = (), top: int = 0
) -> tuple[BranchScores, dict[int, np.ndarray]]:
    """Score all orders in one forest. `firsts` may stand for each question's first order.

    Gives the scores of the first orders, with each total moved to the mean of all its orders.
    For each question that has several, it also gives their totals, as [orders, branches].
    """
    fans = [one.row.fan for one in asked]
    rotated = [order.fan for one in asked for order in one.orders[1:]]
    found = model.engine.score([*(firsts or fans), *rotated], top)
    if not rotated:
        return found, {}
    starts = offsets_of(branch_counts([*fans, *rotated]))
    totals, greedy = found.totals(), np.logical_and.reduceat(found.greedy, found.offsets[:-1])
    branches, later = starts[len(fans)], iter(starts[len(fans) :])
    tokens, by_order = found.offsets[branches], {}
    log_probs, is_greedy = found.log_probs[:tokens].copy(), found.greedy[:tokens].copy()
    for number, one in enumerate(asked):
        if len(one.orders) > 1:
            own = [starts[number], *islice(later, len(one.orders) - 1)]
            places = np.add.outer(own, np.arange(len(one.row.fan.branches)))
            by_order[number], last = totals[places], found.offsets[places[0] + 1] - 1
            with np.errstate(invalid="ignore"):
                log_probs[last] += totals[places].mean(0) - totals[places[0]]
            is_greedy[last] = greedy[places].all(0)
    lengths, finished = found.lengths[:branches], found.finished[:branches]
    return BranchScores(lengths, log_probs, is_greedy, finished, found.top[:tokens]), by_order


def consistency(totals: np.ndarray | None, baseline: np.ndarray | None) -> float:
    """The share of the orders whose own pick is that of their mean. One order agrees with it."""
    if totals is None:
        return 1.0
    with np.errstate(invalid="ignore"):
        scores = totals if baseline is None else totals - baseline
        return float(np.mean(scores.argmax(1) == scores.mean(0).argmax()))
