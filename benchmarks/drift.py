"""How far half precision is from float32, and whether the close-call warning marks what changes.

python -m benchmarks.drift [PARQUET...]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from benchmarks import workloads
from benchmarks.contenders import forget
from prefixscore import Scorer


def timed(scorer: Scorer, table):
    forget(scorer)
    started = time.perf_counter()
    return scorer(table), time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--dtype", default="half")
    parser.add_argument("--rows", type=int, default=48)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    scorers = [Scorer(arguments.model, dtype=dtype) for dtype in ("float32", arguments.dtype)]

    print(f"{scorers[1].info.dtype} against float32\n")
    print("| | mean error | largest | picks changed | rows warned | changed unwarned | speed |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, table in workloads.tables(arguments.files, arguments.rows).items():
        rounds = [[timed(scorer, table) for scorer in scorers] for _ in range(arguments.runs)]
        (exact, _), (half, _) = rounds[0]
        speed = np.median([wide / narrow for (_, wide), (_, narrow) in rounds])
        totals = (pc.struct_field(pc.list_flatten(t["scores"]), "log_prob") for t in (exact, half))
        errors = np.abs(pc.subtract(*totals).to_numpy())
        changed = exact["best"].to_numpy() != half["best"].to_numpy()
        warned = np.array(["drift" in "".join(row) for row in half["warnings"].to_pylist()])
        counts = " | ".join(str(flags.sum()) for flags in (changed, warned, changed & ~warned))
        print(
            f"| `{name}` | {errors.mean():.2g} | {errors.max():.2g} | {counts} | {speed:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
