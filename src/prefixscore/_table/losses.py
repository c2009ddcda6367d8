"""The mean and the histogram of a job's losses, from tallies that add up across parts."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable

_UNITS_PER_NAT = 10**9  # sums of integers do not depend on the order in which parts finish
_EDGES = 0, 0.5, 1, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 12  # wider towards the long tail
_LONGEST_BAR = 30


def tally_losses(losses: Iterable[float], weights: Iterable[int]) -> Counter[str]:
    tally: Counter[str] = Counter()
    for loss, weight in zip(losses, weights, strict=True):
        tally["loss"] += round(loss * weight * _UNITS_PER_NAT)
        tally["weight"] += weight
        tally[_bin_name(bisect_right(_EDGES, loss) - 1)] += 1
    return tally


def mean_loss(totals: Counter[str]) -> float:
    return totals["loss"] / totals["weight"] / _UNITS_PER_NAT


def loss_metrics(totals: Counter[str]) -> dict[str, float]:
    if not totals["weight"]:
        return {}
    return {"loss": mean_loss(totals), "perplexity": perplexity_of(mean_loss(totals))}


def perplexity_of(loss: float) -> float:
    return math.exp(loss) if loss < 709 else math.inf


def report_losses(totals: Counter[str], unit: str) -> list[tuple[str, str]]:
    """The summary's lines. `unit` is what the weights count."""
    if not totals["weight"]:
        return []
    lines = [("Mean loss", f"{mean_loss(totals):.4f} over {totals['weight']:,} {unit}")]
    counts = [totals[_bin_name(index)] for index in range(len(_EDGES))]
    filled = [index for index, count in enumerate(counts) if count]
    for index in range(filled[0], filled[-1] + 1):
        bar = "#" * -(-counts[index] * _LONGEST_BAR // max(counts))
        label = "Rows by loss" if index == filled[0] else ""
        lines.append((label, f"{_bin_name(index):<10}  {bar} {counts[index]:,}"))
    return lines


def _bin_name(index: int) -> str:
    low, *higher = _EDGES[index:]
    return f"{low} to {higher[0]}" if higher else f"{low} or more"
