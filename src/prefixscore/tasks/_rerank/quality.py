"""nDCG@10 and MRR, as sums that add up across parts."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from prefixscore._errors import RowError
from prefixscore._table.rows import parse_list

_DEPTH = 10


def judge(gold: object, ranking: Sequence[int]) -> dict[str, float]:
    if (grades := _grades(gold, len(ranking))) is None:
        return {"not judged": 1}
    ranked, discounts = grades[ranking], 1 / np.log2(np.arange(len(grades)) + 2)
    gained, ideal = (order[:_DEPTH] @ discounts[:_DEPTH] for order in (ranked, -np.sort(-grades)))
    return {"judged": 1, "ndcg": float(gained / ideal), "rr": 1 / (int(np.argmax(ranked > 0)) + 1)}


def quality_metrics(totals: Counter[str]) -> dict[str, float]:
    if not (judged := totals["judged"]):
        return {}
    return {"ndcg_at_10": totals["ndcg"] / judged, "mrr": totals["rr"] / judged, "judged": judged}


def quality_lines(totals: Counter[str], column: str) -> list[tuple[str, str]]:
    lines = [("nDCG@10", "no row was judged")]
    if judged := totals["judged"]:
        lines = [
            ("nDCG@10", f"{totals['ndcg'] / judged:.4f} over {judged:,} queries"),
            ("MRR", f"{totals['rr'] / judged:.4f}"),
        ]
    if unusable := totals["not judged"]:
        lines.append(("Not judged", f"{unusable:,} where {column!r} names no relevant document"))
    return lines


def _grades(gold: object, count: int) -> np.ndarray | None:
    """From a grade for each document, or the index of the relevant one."""
    with suppress(RowError, ValueError, TypeError):
        is_list = isinstance(gold, str) and gold.lstrip().startswith(("[", "("))
        grades = np.array(parse_list(str(gold)) if is_list else gold, float)
        if grades.ndim == 0:
            grades = (np.arange(count) == grades).astype(float)
        if grades.shape == (count,) and np.isfinite(grades).all() and grades.max() > 0:
            return np.maximum(grades, 0)
    return None
