"""Figures for `multi` questions. An answer is a set of labels, and is right only as a whole.

Most labels are rare, so the share of right yes-or-no decisions would flatter a model that always
says no. No figure here is that share.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from prefixscore._labels.counts import RIGHT, Counts, Label, count_label, views_of
from prefixscore._labels.metrics import gap_of, log_loss_of

_OFFERED = "tag offered"
_COUNTED = _OFFERED, "tag gold", "tag said", "tag both"


class Tag(NamedTuple):
    """One label's counts."""

    question: str
    label: Label
    offered: int
    gold: int
    said: int
    both: int

    @property
    def f1(self) -> float:
        """0 for a label that is never gold and never said, as in scikit-learn."""
        return 2 * self.both / max(self.gold + self.said, 1)


def confidence_in(probabilities: Sequence[float], said: Sequence[int]) -> float:
    """The chance that the whole set is right, if the labels err independently."""
    return math.prod(p if place in said else 1 - p for place, p in enumerate(probabilities))


def judge_tags(
    question: str,
    labels: Sequence[str],
    probabilities: Sequence[float],
    said: Sequence[int],
    gold: Sequence[float],
) -> dict[str, Any]:
    """One question's sums. Its log loss and Brier score are those of a boolean for each label."""
    rights = [place for place, weight in enumerate(gold) if weight]
    pairs, right = list(zip(probabilities, gold, strict=True)), set(said) == set(rights)
    sums: dict[str, Any] = {
        "judged": 1,
        "right": int(right),
        "log loss": sum(log_loss_of([p, 1 - p], [g, 1 - g]) for p, g in pairs),
        "brier": 2 * sum((p - g) ** 2 for p, g in pairs),
        **gap_of(confidence_in(probabilities, said), right),
        **count_label(RIGHT, question, labels, rights),
    }
    counted = range(len(labels)), rights, said, set(said).intersection(rights)
    for what, places in zip(_COUNTED, counted, strict=True):
        for place in places:
            sums.update(count_label(what, question, labels, place))
    return sums


def tags_of(sums: Mapping[str, float]) -> list[Tag]:
    """Every label of the `multi` questions, in the finest view."""
    counts: Counts = next((counts for _, counts in views_of(sums, RIGHT)), {_OFFERED: {}})
    return [
        Tag(question, label, *(counts[what][question][label] for what in _COUNTED))
        for question, offered in counts[_OFFERED].items()
        for label in offered
    ]


def f1_metrics(sums: Mapping[str, float]) -> dict[str, float]:
    """Micro-F1 and macro-F1, and the same for always giving the commonest set of labels."""
    if not (tags := tags_of(sums)):
        return {}
    rights = next(views_of(sums, RIGHT))[1][RIGHT]
    sets = {
        question: max((label for label in own if isinstance(label, tuple)), key=own.__getitem__)
        for question, own in rights.items()
        if any(isinstance(label, tuple) for label in own)
    }
    constant = [
        tag._replace(said=tag.offered, both=tag.gold)
        if tag.label in sets[tag.question]
        else tag._replace(said=0, both=0)
        for tag in tags
    ]
    return _f1(tags) | {f"majority_{name}": value for name, value in _f1(constant).items()}


def losses_of_rates(sums: Mapping[str, float]) -> tuple[float, float]:
    """The summed log loss and Brier score of giving every row each label's rate in the gold."""
    log_loss = brier = 0.0
    for tag in tags_of(sums):
        yes, no = shares = tag.gold / tag.offered, 1 - tag.gold / tag.offered
        log_loss += tag.offered * log_loss_of(shares, shares)
        brier += tag.offered * 2 * yes * no
    return log_loss, brier


def _f1(tags: Sequence[Tag]) -> dict[str, float]:
    pooled = Tag("", "", *map(sum, zip(*(tag[2:] for tag in tags), strict=True)))
    return {"micro_f1": pooled.f1, "macro_f1": sum(tag.f1 for tag in tags) / len(tags)}
