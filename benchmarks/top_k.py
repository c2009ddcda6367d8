"""Time exact top-k against full scoring, and check that both pick the same candidates.

python -m benchmarks.top_k [PARQUET]
"""

import argparse
import time
from pathlib import Path
from statistics import median

from benchmarks import workloads
from benchmarks.contenders import forget
from prefixscore import Scorer
from prefixscore.tasks import ScoreTask


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: generated rows of 77 labels")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--top-k", type=int, nargs="+", default=[1, 5])
    arguments = parser.parse_args()
    file, rows = arguments.file, arguments.rows
    table = workloads.read(file, rows) if file else workloads.generate("labels", rows)

    scorers = {
        k: Scorer(arguments.model, task=ScoreTask(top_k=k)) for k in [None, *arguments.top_k]
    }
    seconds, best = {k: [] for k in scorers}, {}
    for _ in range(arguments.runs):
        for k, scorer in scorers.items():
            forget(scorer)
            started = time.perf_counter()
            best[k] = scorer(table)["best"].to_pylist()
            seconds[k].append(time.perf_counter() - started)

    print("| top k | computed tokens | seconds | times full scoring | same best |")
    print("|--:|--:|--:|--:|--:|")
    for k, scorer in scorers.items():
        tokens, took = scorer.stats.computed_tokens // arguments.runs, median(seconds[k])
        same = sum(ours == full for ours, full in zip(best[k], best[None], strict=True))
        ratio = median(seconds[None]) / took
        print(f"| {k or 'all'} | {tokens:,} | {took:.1f} | {ratio:.1f} | {same} of {len(table)} |")


if __name__ == "__main__":
    main()
