"""nDCG@10 and MRR, as sums that add up across parts."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from prefixscore._labels.gold import readings
from prefixscore._labels.gold_task import Verdict
from prefixscore._labels.trec import DEPTH, QRELS
from prefixscore._text.nested import parsed_if_possible

_HIGHEST_GRADE = 2.0**53


def grade_readings(
    gold: object, documents: Sequence[str], labels: Sequence[str] | None
) -> tuple[str, dict[str, list[float]]]:
    """The gold's group, and each document's grade under every format that fits."""
    if (grades := _listed_grades(gold)) is not None:
        usable = grades.shape == (len(documents),) and (abs(grades) < _HIGHEST_GRADE).all()
        found = {"flags": np.maximum(grades, 0).tolist()} if usable and grades.max() > 0 else {}
        return "lists of grades", found
    named = readings(gold, documents, labels).items()
    return "", {name: [float(n in own) for n in range(len(documents))] for name, own in named}


def figures_of(grades: Sequence[float], relevance: Sequence[float]) -> dict[str, float]:
    """One query's figures, and those of the order in which its documents came."""
    gains, figures = np.array(grades, float), dict[str, float]()
    ranks = np.unique(np.negative(relevance), return_inverse=True)[1]
    for order, own in (("", ranks), ("first_stage_", np.arange(len(gains)))):
        figures |= {f"{order}ndcg_at_10": _ndcg(gains, own), f"{order}mrr": _rr(gains > 0, own)}
    return figures


def quality_metrics(verdict: Verdict) -> dict[str, float]:
    if not (judged := verdict.judged):
        return {}
    names = (order + name for order in ("", "first_stage_") for name in ("ndcg_at_10", "mrr"))
    return {name: verdict.sums[name] / judged for name in names} | {"judged": judged}


def quality_lines(verdict: Verdict, column: str) -> list[tuple[str, str]]:
    if verdict.doubts:
        return [("nDCG@10", f"left out, since {text}") for text in verdict.doubt_texts()]
    lines, as_trec = [("nDCG@10", "no row was judged")], QRELS in verdict.formats
    if found := quality_metrics(verdict):
        text = "{:.4f} among the listed documents; the input's own order has {:.4f}"
        if as_trec:
            text = "{:.4f} as trec_eval gives it; the run's own order has {:.4f}"
        read = f", with gold read as {verdict.formats['']}" if "" in verdict.formats else ""
        lines = [
            ("nDCG@10", text.format(found["ndcg_at_10"], found["first_stage_ndcg_at_10"])),
            ("MRR", text.format(found["mrr"], found["first_stage_mrr"])),
            ("Judged", f"{found['judged']:,} queries{read}"),
        ]
    which = f"where {column!r} names no relevant document"
    return lines + verdict.left_out_lines("with no judgements" if as_trec else which)


def _ndcg(grades: np.ndarray, ranks: np.ndarray) -> float:
    """Documents of one rank tie. Like `_rr`, this is the mean over all their orders."""
    shared = (np.bincount(ranks, grades) / np.bincount(ranks))[np.sort(ranks)]
    discounts = 1 / np.log2(np.arange(min(len(grades), DEPTH)) + 2)
    return float(shared[:DEPTH] @ discounts / (-np.sort(-grades)[:DEPTH] @ discounts))


def _rr(relevant: np.ndarray, ranks: np.ndarray) -> float:
    best = ranks[relevant].min()
    tied = relevant[ranks == best]
    passed = np.arange(len(tied) - tied.sum() + 1)
    hit = tied.sum() / (len(tied) - passed)  # the chance of each place, after that many misses
    chances = hit * np.cumprod([1, *(1 - hit[:-1])])
    return float(chances @ (1 / ((ranks < best).sum() + passed + 1)))


def _listed_grades(gold: object) -> np.ndarray | None:
    """None if the gold is no list of numbers."""
    with suppress(ValueError, TypeError, OverflowError):
        if isinstance(gold := parsed_if_possible(gold), list | tuple):
            return np.array(gold, float)
    return None
