"""What the batch job does besides running the model, on a tiny one.

python -m benchmarks.pipeline grouping    tokens computed on shuffled rows, with --group-prefixes
python -m benchmarks.pipeline driver      the bytes that the driver reads of a 2 GB Parquet file
python -m benchmarks.pipeline busy        a Ray job's rate beside a busy process on every core
python -m benchmarks.pipeline report      a report's peak memory on 100,000 and 1,000,000 rows
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import prefixscore
from benchmarks import workloads
from benchmarks.efficiency import forest_of
from benchmarks.scale import run_job
from prefixscore._batch.store.output import MANIFEST, OutputFolder
from prefixscore._batch.store.summary import store_summary
from prefixscore._batch.store.totals import Totals
from prefixscore._cluster.startup import connected
from prefixscore._inputs import locations
from prefixscore._model import quiet_libraries
from prefixscore.tasks import ScoreTask


def words(draw: random.Random, count: int) -> str:
    return "".join(f" {word}" for word in draw.choices(workloads.WORDS, k=count))


def short_rows(count: int) -> pa.Table:
    draw = random.Random(0)
    prompts, gold = [words(draw, 4) for _ in range(count)], [n % 2 for n in range(count)]
    return pa.table({"prompt": prompts, "candidates": [[" open", " close"]] * count, "gold": gold})


def grouping(folder: Path, model: str) -> None:
    draw = random.Random(0)
    headers = [words(draw, 500) for _ in range(200)]
    prompts = [header + words(draw, 8) for header in headers for _ in range(50)]
    draw.shuffle(prompts)
    table = pa.table({"prompt": prompts, "candidates": [[" open", " close"]] * len(prompts)})
    pq.write_table(table, source := folder / "rows.parquet")
    nodes = len(forest_of(prefixscore.Scorer(model), table))
    for flags in (
        {"no_ray": True},
        {"no_ray": True, "group_prefixes": True},
        {"group_prefixes": True},
    ):
        summary = prefixscore.run(
            source, folder / "out", model=model, prefix_cache_mb=0, overwrite=True, **flags
        )
        computed = int(re.search(r"([\d,]+) computed", str(summary))[1].replace(",", ""))
        print(f"{flags}: {computed / nodes:.2f} times the trie's {nodes:,} nodes")
        print(*re.findall("Hint.*", str(summary)))


def driver(folder: Path, model: str) -> None:
    source, rows = folder / "rows.parquet", short_rows(1000)
    with pq.ParquetWriter(source, rows.schema.append(pa.field("image", pa.binary()))) as writer:
        for _ in range(20):
            writer.write_table(
                rows.append_column("image", [[os.urandom(100_000) for _ in range(1000)]])
            )

    def bytes_read() -> int:
        """By all its threads, from any file. It takes in children only once they have ended."""
        return int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])

    with connected():
        prefixscore.run(source, folder / "warm", model=model, limit=1)  # imports are reads too
        before = bytes_read()
        summary = prefixscore.run(source, folder / "out", model=model)
        read = bytes_read() - before
    size = source.stat().st_size
    print(f"{summary.rows:,} rows, {size / 1e9:.1f} GB: the driver read {read / size:.2%} as much")


def busy(folder: Path, model: str) -> None:
    pq.write_table(short_rows(24_000), source := folder / "rows.parquet")
    idle = run_job(source, model, sample_every=3600).steady_rate
    with ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)
        found = run_job(source, model, sample_every=3600).steady_rate
    print(f"{found:,.0f} rows/s, which is {found / idle:.0%} of {idle:,.0f} on an idle machine")


def report(folder: Path, model: str) -> None:
    """One real part is repeated, to spare scoring a million rows."""
    pq.write_table(short_rows(4000), source := folder / "rows.parquet")
    output, peaks = OutputFolder(locations.parse_location(str(folder / "out"))), []
    prefixscore.run(
        source, folder / "out", model=model, no_ray=True, rows_per_part=4000, gold_column="gold"
    )
    first = output.read_manifest()
    part = output.read_part(first, 0)
    for rows in (100_000, 1_000_000):
        manifest = replace(first, inputs=[first.inputs[0] | {"rows": rows}])
        output.write(MANIFEST, manifest.to_json())
        for number in range(manifest.parts):
            column = part.schema.get_field_index("source_row")
            numbered = part.set_column(column, "source_row", [np.array(manifest.rows_of(number))])
            output.write_part(manifest, number, numbered)
        store_summary(output, manifest, ScoreTask(gold_column="gold"), Totals())
        command = [sys.executable, "-m", "prefixscore", "report", folder / "out", "--by=gold"]
        # A child of this process would start with this one's peak.
        timed = subprocess.run(
            [sys.executable, "-c", PEAK, *command], capture_output=True, text=True, check=True
        )
        peak, seconds = map(float, timed.stdout.split())
        peaks.append(peak)
        print(f"{rows:,} rows: {peak / 1024:.0f} MiB, {seconds:.0f} s")
    print(f"Peak memory grew {peaks[1] / peaks[0]:.2f} times.")


PEAK = """
import resource, subprocess, sys, time
began = time.time()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, time.time() - began)
"""


def main() -> None:
    measures = {measure.__name__: measure for measure in (grouping, driver, busy, report)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("measure", choices=measures)
    measure = measures[parser.parse_args().measure]
    quiet_libraries()
    with tempfile.TemporaryDirectory() as name:
        texts = [" " + " ".join(workloads.WORDS)]
        measure(Path(name), workloads.save_random_model(Path(name, "model"), workloads.TINY, texts))


if __name__ == "__main__":
    main()
