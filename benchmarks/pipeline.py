"""What the batch job does besides running the model, on a tiny one.

python -m benchmarks.pipeline grouping    tokens computed on shuffled rows, with --group-prefixes
python -m benchmarks.pipeline driver      the bytes that the driver reads of a 2 GB Parquet file
python -m benchmarks.pipeline busy        a Ray job's rate beside a busy process on every core
python -m benchmarks.pipeline report      a report's peak memory on 100,000 and 1,000,000 rows
python -m benchmarks.pipeline export      the same for export, to three kinds of file
python -m benchmarks.pipeline corpus      the same for rerank --run, as its BEIR corpus grows
"""

import argparse
import os
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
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
from prefixscore.tasks import PerplexityTask, ScoreTask, Task

SIZES = 100_000, 1_000_000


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
    jobs = repeated_job(folder, model, short_rows(4000), ScoreTask(gold_column="gold"))
    growth(jobs, ["report", folder / "out", "--by=gold"])


def export(folder: Path, model: str) -> None:
    draw, command = random.Random(0), ["export", folder / "out"]
    sizes = {"text": 4, "body": 200}
    table = pa.table({name: [words(draw, n) for _ in range(4000)] for name, n in sizes.items()})
    growth(
        repeated_job(folder, model, table, PerplexityTask()),
        [*command, folder / "kept.csv", "--where=num_tokens > 1"],
        [*command, folder / "all.parquet"],
        [*command, folder / "sorted.jsonl", "--order-by=perplexity"],
    )


def corpus(folder: Path, model: str) -> None:
    """The same run, of 20 queries with 100 documents each, over a corpus that grows."""
    draw, queries = random.Random(0), range(20)
    texts = [words(draw, 60) for _ in range(1000)]
    hits = (f"q{q} Q0 {d} 1 {d} a\n" for q in queries for d in draw.sample(range(SIZES[0]), 100))
    (run := folder / "run.trec").write_text("".join(hits))
    (folder / "queries.jsonl").write_text(
        "".join(f'{{"_id": "q{q}", "text": "a"}}\n' for q in queries)
    )

    def corpora() -> Iterator[int]:
        for size in SIZES:
            with (folder / "corpus.jsonl").open("w") as file:
                for name in range(size):  # counting down, so that the run's documents come last
                    file.write(f'{{"_id": "{size - 1 - name}", "text": "{texts[name % 1000]}"}}\n')
            yield size

    flags = "--run", run, "--model", model, "--template={query}{document}", "--no-ray"
    growth(corpora(), ["rerank", folder, folder / "out", *flags, "--strict", "--overwrite"])


def repeated_job(folder: Path, model: str, table: pa.Table, task: Task) -> Iterator[int]:
    """Leaves a job of each size in turn. One real part is repeated, to spare scoring them all."""
    pq.write_table(table, source := folder / "rows.parquet")
    output = OutputFolder(locations.parse_location(str(folder / "out")))
    flags = {"no_ray": True, "rows_per_part": len(table)}
    prefixscore.run(source, folder / "out", model=model, task=task, **flags)
    first = output.read_manifest()
    part = output.read_part(first, 0)
    for rows in SIZES:
        manifest = replace(first, inputs=[first.inputs[0] | {"rows": rows}])
        output.write(MANIFEST, manifest.to_json())
        for number in range(manifest.parts):
            column = part.schema.get_field_index("source_row")
            numbered = part.set_column(column, "source_row", [np.array(manifest.rows_of(number))])
            output.write_part(manifest, number, numbered)
        store_summary(output, manifest, task, Totals())
        yield rows


def growth(sizes: Iterator[int], *commands: list) -> None:
    """Each step of `sizes` makes what the commands read."""
    peaks = []
    for size in sizes:
        for command in commands:
            # A child of this process would start with this one's peak.
            measured = [sys.executable, "-c", PEAK, sys.executable, "-m", "prefixscore", *command]
            peak, seconds = map(float, subprocess.check_output(measured, text=True).split())
            peaks.append(peak)
            print(f"{size:,}: {peak / 1024:.0f} MiB, {seconds:.0f} s, {Path(command[2]).name}")
    ratios = np.divide(peaks[len(commands) :], peaks[: len(commands)])
    print(f"Peak memory grew {', '.join(f'{ratio:.2f}' for ratio in ratios)} times.")


PEAK = """
import resource, subprocess, sys, time
began = time.time()
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, time.time() - began)
"""


def main() -> None:
    measures = {
        measure.__name__: measure for measure in (grouping, driver, busy, report, export, corpus)
    }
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
