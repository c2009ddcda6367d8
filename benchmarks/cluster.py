"""What a job on Ray pays for its start, for a store's outage and for many files, on a tiny model.

python -m benchmarks.cluster startup    a one-row job on Ray against --no-ray
python -m benchmarks.cluster outage     a mock S3 that answers 503 for 40 s, in reads and in writes
python -m benchmarks.cluster files      the time to the first part, for 1,000 and 10,000 Hub files

The mock servers are those of the tests, so this needs the `dev` extra.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from benchmarks import workloads
from benchmarks.pipeline import short_rows
from prefixscore._inputs.locations import parse_location
from tests.buckets import s3_server
from tests.hub import Hub
from tests.processes import eventually

_OUTAGE_SECONDS = 40


def command(source: object, output: object, model: str, *flags: str) -> list[str]:
    words = ["-m", "prefixscore", "score", source, output, "--model", model, "--strict", *flags]
    return [sys.executable, *map(str, words)]


def seconds_of(*job: object) -> float:
    began = time.perf_counter()
    subprocess.run(command(*job, "--overwrite"), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def startup(folder: Path, model: str) -> None:
    pq.write_table(short_rows(1), source := folder / "row.parquet")
    ratios = []
    for _ in range(3):
        alone, on_ray = (seconds_of(source, folder / "out", model, *f) for f in (["--no-ray"], []))
        ratios.append(on_ray / alone)
        print(f"In process {alone:.1f} s, on Ray {on_ray:.1f} s: {ratios[-1]:.2f} times as long.")
    print(f"Median: {np.median(ratios):.2f}.")


def outage(folder: Path, model: str) -> None:
    with s3_server("data") as s3:
        os.environ.update(s3.environment)
        store = parse_location("s3://data").fs
        pq.write_table(short_rows(200), "data/rows.parquet", filesystem=store)

        def job(name: str) -> float:
            return seconds_of("s3://data/rows.parquet", f"s3://data/{name}", model)

        def is_an_actors_read(request: object) -> bool:
            """The command itself reads the input only before it writes the manifest."""
            seen.append(request.method == "PUT")
            return any(seen) and request.method == "GET" and request.path.endswith("rows.parquet")

        calm, seen = job("calm"), []
        waiting = s3.go_down(
            _OUTAGE_SECONDS,
            is_an_actors_read,
            lambda request: request.method == "PUT" and "part-00003" in request.path,
        )
        stormy = job("stormy")
        tables = [pq.read_table(f"data/{name}", filesystem=store) for name in ("calm", "stormy")]
    if waiting or tables[0] != tables[1]:
        raise SystemExit("an outage did not happen, or the results differ")
    print(f"Undisturbed {calm:.0f} s; with two outages of {_OUTAGE_SECONDS} s, {stormy:.0f} s.")
    print(f"{s3.refused} requests were refused, and the {len(tables[1])} rows are the same.")


def files(folder: Path, model: str) -> None:
    row = {"prompt": " open", "candidates": [" open", " close"], "padding": "x" * 5000}
    seconds = []
    with pytest.MonkeyPatch.context() as patch, Hub(patch, folder / "cache") as hub:
        os.environ.update(HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}", HF_HUB_OFFLINE="0")
        for count in (1000, 10_000):  # even the fewer have enough bytes to be scanned on Ray
            name, out = f"datasets/owner/files-{count}", folder / str(count)
            data = json.dumps(row).encode()
            hub.repositories[name] = {f"data/{n:05}.jsonl": data for n in range(count)}
            hub.asked.clear()
            began = time.perf_counter()
            with subprocess.Popen(command(f"hf://{name}/data", out, model)) as job:
                eventually(lambda out=out: any(out.glob("part-*")), job, seconds=3600)
                seconds.append(time.perf_counter() - began)
                job.send_signal(signal.SIGINT)
            calls = sum(path.startswith("/api/") for path in hub.asked)
            print(f"{count:,} files: {seconds[-1]:.0f} s, and {calls} calls of the Hub's API.")
    print(f"The time to the first part grew {seconds[1] / seconds[0]:.1f} times.")


def main() -> None:
    measures = {measure.__name__: measure for measure in (startup, outage, files)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    measure = measures[parser.parse_args().measure]
    with tempfile.TemporaryDirectory() as name:
        texts = [" " + " ".join(workloads.WORDS)]
        measure(Path(name), workloads.save_random_model(Path(name, "model"), workloads.TINY, texts))


if __name__ == "__main__":
    main()
