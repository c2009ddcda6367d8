"""Time unmodified lm-eval through `local-completions` against its own hf model, in one run.

python -m benchmarks.harness_over_http [PARQUET]
"""

import argparse
import time
from pathlib import Path

import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from benchmarks import workloads
from benchmarks.contenders import with_lm_eval
from benchmarks.load import server
from prefixscore._engine.hf.precision import float32_tolerance


def rate(model, table) -> tuple[float, np.ndarray]:
    started = time.perf_counter()
    totals = np.array(with_lm_eval(model, table))
    return len(table) / (time.perf_counter() - started), totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", type=Path, help="default: generated fewshot rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int, default=96, help="the hf model gets the first 16")
    parser.add_argument("--batch-size", type=int, default=64)
    arguments = parser.parse_args()
    file, rows, model = arguments.file, arguments.rows, arguments.model
    table = workloads.read(file, rows) if file else workloads.generate("fewshot", rows)

    with server(model) as url:
        address = url.replace("/api/score", "/v1/completions")
        remote = LocalCompletionsAPI(
            model=model,
            base_url=address,
            batch_size=arguments.batch_size,
            tokenizer_backend="huggingface",
        )
        ours, found = rate(remote, table)
    own = [
        rate(HFLM(model, device="cpu", dtype="float32", batch_size=size), table[:16])
        for size in (4, 8)
    ]
    theirs, expected = max(own, key=lambda timed: timed[0])
    difference = np.abs(found[: len(expected)] - expected)
    if not (difference <= float32_tolerance(expected)).all():
        raise SystemExit(f"The two disagree by up to {difference.max():.3g} nats.")
    print(f"{ours:.2f} rows/s over HTTP and {theirs:.2f} with hf: {ours / theirs:.1f} times")


if __name__ == "__main__":
    main()
