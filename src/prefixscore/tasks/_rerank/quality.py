"""nDCG@10 and MRR, as sums that add up across parts."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from prefixscore._errors import RowError
from prefixscore._table.gold import parse_numbers

_DEPTH = 10


def judge(gold: object, ranking: Sequence[int]) -> dict[str, float]:
    numbers, count = _numbers(gold), len(ranking)
    grades = np.maximum(numbers, 0) if numbers.ndim else (np.arange(count) == numbers) * 1.0
    ends = {} if numbers.ndim else {"index 0": int(numbers == 0), "index N": int(numbers == count)}
    if grades.shape != (count,) or not np.isfinite(grades).all() or not grades.any():
        return {"not judged": 1, **ends}
    ranked, discounts = grades[ranking], 1 / np.log2(np.arange(len(grades)) + 2)
    gained, ideal = (order[:_DEPTH] @ discounts[:_DEPTH] for order in (ranked, -np.sort(-grades)))
    first = int(np.argmax(ranked > 0)) + 1
    return {"judged": 1, "ndcg": float(gained / ideal), "rr": 1 / first, **ends}


def counts_from_one(totals: Counter[str]) -> bool:
    """Read from 0, such indexes would each name the wrong document."""
    return bool(totals["index N"]) and not totals["index 0"]


def quality_metrics(totals: Counter[str]) -> dict[str, float]:
    if not (judged := totals["judged"]) or counts_from_one(totals):
        return {}
    return {"ndcg_at_10": totals["ndcg"] / judged, "mrr": totals["rr"] / judged, "judged": judged}


def quality_lines(totals: Counter[str], column: str) -> list[tuple[str, str]]:
    if counts_from_one(totals):
        return [("nDCG@10", f"left out, since {column!r} seems to count from 1, not from 0")]
    lines = [("nDCG@10", "no row was judged")]
    if judged := totals["judged"]:
        lines = [
            ("nDCG@10", f"{totals['ndcg'] / judged:.4f} over {judged:,} queries"),
            ("MRR", f"{totals['rr'] / judged:.4f}"),
        ]
    if unusable := totals["not judged"]:
        lines.append(("Not judged", f"{unusable:,} where {column!r} names no relevant document"))
    return lines


def _numbers(gold: object) -> np.ndarray:
    """A grade for each document, or the index of the relevant one, or else NaN."""
    with suppress(RowError, ValueError, TypeError):
        is_list = isinstance(gold, str) and gold.lstrip().startswith(("[", "("))
        return np.array(parse_numbers(str(gold)) if is_list else gold, float)
    return np.array(np.nan)
