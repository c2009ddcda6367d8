"""What can be had without reading a row, and whether a job's picks are little more than that."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from prefixscore._labels.counts import PICKED, RIGHT, WEIGHT, Label, label_name, views_of

_NEARLY_EVERY, _FEWEST_PICKS = 0.9, 20
_ADVICE = "A zero-shot model may favour a label whatever a row says, which --baseline corrects"


class Majority(NamedTuple):
    """The best answer that is the same for every row: a text or a position, for each question."""

    right: float
    labels: dict[str, Label]

    @staticmethod
    def of(sums: Mapping[str, float]) -> "Majority":
        found = []
        for _, counts in views_of(sums, RIGHT):
            best = {question: own.most_common(1)[0] for question, own in counts[RIGHT].items()}
            labels = {question: label for question, (label, _) in best.items()}
            found.append(Majority(sum(count for _, count in best.values()), labels))
        return max(found, key=lambda one: one.right)

    def __str__(self) -> str:
        if len(self.labels) > 1:
            return "each question's commonest label"
        return label_name(*self.labels.values())


def losses_of_shares(sums: Mapping[str, float]) -> tuple[float, float]:
    """The summed log loss and Brier score of giving every row its labels' shares of the gold."""
    found = []
    for _, counts in views_of(sums, WEIGHT):
        shares = [(w, w / own.total()) for own in counts[WEIGHT].values() for w in own.values()]
        log_loss = -sum(weight * math.log(share) for weight, share in shares)
        found.append((log_loss, sums["gold squares"] - sum(w * share for w, share in shares)))
    return min(found, default=(0, 0))


def one_label_warning(totals: Counter[str], judged: Counter[str]) -> str | None:
    """Words for a label that takes nearly every pick, unless the gold is about as uneven."""
    golds = {view: counts[RIGHT] for view, counts in views_of(judged, RIGHT)}
    for view, counts in views_of(totals, PICKED):
        for question, picks in counts[PICKED].items():
            [(label, count)] = picks.most_common(1)
            if picks.total() < _FEWEST_PICKS or (share := count / picks.total()) < _NEARLY_EVERY:
                continue
            asked = f" for {question!r:.60}" if question else ""
            text = f"{label_name(label)} takes {share:.1%} of the picks{asked}"
            if gold := golds.get(view, {}).get(question):
                deserved = gold[label] / gold.total()
                if 2 * (1 - share) >= 1 - deserved:
                    continue
                text += f", but is the gold of {deserved:.1%}"
            return f"{text}. {_ADVICE}"
    return None
