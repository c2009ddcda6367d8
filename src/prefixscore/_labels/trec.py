"""nDCG@10 and MRR as trec_eval gives them, which is how retrieval benchmarks publish them."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

QUERY_ID, DOCUMENT_IDS, QRELS = "query_id", "document_ids", "qrels"
"""The columns of a benchmark's row. The last has all the query's judgements, retrieved or not."""
JUDGEMENTS = pa.list_(pa.struct({"document_id": pa.string(), "grade": pa.int32()}))
DEPTH = 10


def trec_order(ids: Sequence[str], scores: Sequence[float]) -> list[int]:
    """Their places, best first. trec_eval compares float32, and a tie goes to the later id."""
    with np.errstate(over="ignore"):
        keys = list(zip(np.array(scores, np.float32).tolist(), ids, strict=True))
    return sorted(range(len(keys)), key=keys.__getitem__, reverse=True)


def judgements_in(cell: object) -> dict[str, int] | None:
    """None unless the cell is a list of judgements."""
    if not (isinstance(cell, list) and cell):
        return None
    if not all(isinstance(one, dict) and isinstance(one.get("grade"), int) for one in cell):
        return None
    return {str(one.get("document_id")): one["grade"] for one in cell}


def trec_figures(
    grades: Mapping[str, int], given: Sequence[object], relevance: Sequence[float]
) -> dict[str, float]:
    """One query's figures, and those of the order in which its documents came."""
    ideal, figures = _dcg(sorted(grades.values(), reverse=True)), {}
    ids = list(map(str, given))
    for order, places in (("", trec_order(ids, relevance)), ("first_stage_", range(len(ids)))):
        gains = [grades.get(ids[place], 0) for place in places]
        figures[f"{order}ndcg_at_10"] = _dcg(gains) / ideal if ideal else 0.0
        figures[f"{order}mrr"] = next((1 / n for n, gain in enumerate(gains, 1) if gain > 0), 0.0)
    return figures


def _dcg(gains: Iterable[int]) -> float:
    ranked = zip(range(1, DEPTH + 1), gains, strict=False)
    return sum(gain / math.log2(rank + 1) for rank, gain in ranked if gain > 0)
