"""How the batch job's time and memory grow, and what Ray costs.

python -m benchmarks.scale rows              100,000 rows against 1,000,000, on a tiny model
python -m benchmarks.scale ray [PARQUET]     the Ray pipeline's rate against --no-ray
python -m benchmarks.scale prompt            memory for a 6,000-token prompt and 64 candidates
"""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import workloads


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    """The most that the job's processes held together, with shared pages counted once."""
    steady_rate: float
    """Rows a second, from when the first part was written to when the last was."""


def run_job(source: Path, model: str, *flags: str, sample_every: float = 2) -> Run:
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, "-m", "prefixscore", "score", source, output, "--model", model]
        started, peak = time.perf_counter(), 0
        with subprocess.Popen([*command, "--strict", *flags], stdout=sys.stderr) as job:
            while job.returncode is None:
                peak = max(peak, _memory_of(job.pid))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(sample_every)
        seconds = time.perf_counter() - started
        if job.returncode:
            raise SystemExit(job.returncode)
        parts = sorted(Path(output).glob("part-*"), key=lambda part: part.stat().st_mtime)
        rows = sum(pq.read_metadata(part).num_rows for part in parts[1:])
        span = parts[-1].stat().st_mtime - parts[0].stat().st_mtime
        return Run(seconds, peak, rows / span if span else 0)


def _memory_of(pid: int) -> int:
    total, root = 0, psutil.Process(pid)
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def growth_with_rows(folder: Path, arguments: argparse.Namespace) -> None:
    model = workloads.save_random_model(
        folder / "model", workloads.TINY, [" " + " ".join(workloads.WORDS)]
    )
    runs = []
    for rows in (arguments.rows or 100_000, 10 * (arguments.rows or 100_000)):
        words = np.random.default_rng(0).choice(workloads.WORDS, (rows, 4)).tolist()
        prompts = [" " + " ".join(row) for row in words]
        table = pa.table({"prompt": prompts, "candidates": [[" open", " close"]] * rows})
        pq.write_table(table, folder / "rows.parquet", row_group_size=rows)
        runs.append(run_job(folder / "rows.parquet", model))
        print(f"{rows:,} rows: {runs[-1].seconds:.0f} s, {runs[-1].peak_bytes / 1e9:.2f} GB")
    small, large = runs
    print(f"Time grew {large.seconds / small.seconds:.1f} times", end=", ")
    print(f"and peak memory by {large.peak_bytes / small.peak_bytes - 1:.0%}.")


def cost_of_ray(folder: Path, arguments: argparse.Namespace) -> None:
    file, rows = arguments.file, arguments.rows or 192
    table = workloads.read(file, rows) if file else workloads.generate("endings", rows)
    pq.write_table(table, folder / "rows.parquet")
    shares = []
    for _ in range(arguments.runs):
        alone, on_ray = (
            run_job(folder / "rows.parquet", arguments.model, *flags, sample_every=3600).steady_rate
            for flags in (["--no-ray"], [])
        )
        shares.append(on_ray / alone)
        print(f"In process {alone:.2f} rows/s, on Ray {on_ray:.2f} rows/s: {shares[-1]:.0%}.")
    print(f"Median: {np.median(shares):.0%}.")


def long_prompt(folder: Path, arguments: argparse.Namespace) -> None:
    ids = np.random.default_rng(0).integers(100, 1000, 6000 + 64 * 8)
    row = {"prompt": [ids[:6000].tolist()], "candidates": [ids[6000:].reshape(64, 8).tolist()]}
    pq.write_table(pa.table(row), folder / "row.parquet")
    run_job(folder / "row.parquet", arguments.model, "--no-ray")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"Peak resident memory: {peak / 1e9:.2f} GB.")


def main() -> None:
    measures = {"rows": growth_with_rows, "ray": cost_of_ray, "prompt": long_prompt}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    parser.add_argument("file", nargs="?", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--runs", type=int, default=3, help="of each side, in turns, for ray")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        measures[arguments.measure](Path(folder), arguments)


if __name__ == "__main__":
    main()
