"""How many rows a second one actor can prepare and shape, with the model's forward stubbed out.

python -m benchmarks.host [PARQUET...] [--against COMMIT] [--forward | --lone] [--compile]

Everything that a GPU's host does is timed: tokenising, the forest, the prefix cache, each pass's
plan for the fused kernel, and the Arrow columns. Each side runs in a process of its own, in turns.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import pyarrow.parquet as pq
import torch

from benchmarks import workloads
from benchmarks.contenders import forget
from prefixscore import Scorer
from prefixscore._engine.kernels.fused import FusedKernel
from prefixscore._model import quiet_libraries

ROOT = Path(__file__).parent.parent
GPU_PASS = 16384
ANSWER = [sys.executable, "-m", "benchmarks.host", "--answer"]


def stub(scorer: Scorer, on_pass: Callable[[int], None] = lambda tokens: None) -> None:
    """Make a scorer plan as for a GPU, but compute nothing."""

    def run_pass(tokens, depths, plan, **_):
        on_pass(len(tokens))
        return torch.zeros(len(plan.read_rows), 1)

    def read(states, rows, *_):
        return -torch.rand(len(rows), 2)

    engine = scorer._model.engine
    engine.shared.kernel, engine.backbone.run_pass = FusedKernel, run_pass
    engine.backbone.read = read


def lone_rates(scorer: Scorer, rows: list[dict]) -> list[float]:
    """Each row is a call of its own."""
    forget(scorer)
    before, started = scorer.stats.computed_tokens, time.perf_counter()
    for row in rows:
        scorer.score(**row)
    seconds = time.perf_counter() - started
    return [len(rows) / seconds, (scorer.stats.computed_tokens - before) / seconds]


def answer(model: str, *, stubbed: bool, compiled: bool) -> None:
    """For each file that stdin names, print the rows and the computed tokens a second."""
    if stubbed:
        torch.set_num_threads(1)
        stub(scorer := Scorer(model, device="cpu", max_batch_tokens=GPU_PASS))
    else:
        scorer = Scorer(model, **{"compile": "on"} if compiled else {})
        if scorer.info.fallback:
            raise SystemExit(scorer.info.fallback)
    for line in sys.stdin:
        table = pq.read_table(line.strip())
        if Path(line.strip()).stem == "lone":
            print(json.dumps(lone_rates(scorer, table.to_pylist())), flush=True)
            continue
        forget(scorer)
        before, started = scorer.stats.computed_tokens, time.perf_counter()
        failed = len(table) - scorer(table)["error"].null_count
        seconds, tokens = time.perf_counter() - started, scorer.stats.computed_tokens - before
        if failed:
            raise SystemExit(f"{failed} rows of {line.strip()} failed")
        print(json.dumps([len(table) / seconds, tokens / seconds]), flush=True)


def checkout_of(commit: str, folder: Path) -> Path:
    """It runs its own copy of this script, which knows its code."""
    archive = subprocess.check_output(["git", "archive", commit, "src", "benchmarks"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return folder


def compiling_seconds(model: str, cache: Path) -> list[float]:
    """What compiling adds to a process's start: with an empty compile cache, and then again."""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache)}

    def start(*flags: str) -> float:
        started, command = time.perf_counter(), [*ANSWER, "--model", model, "--forward", *flags]
        subprocess.run(command, input=b"", env=environment, cwd=ROOT, check=True)
        return time.perf_counter() - started

    eager = min(start(), start())
    return [start("--compile") - eager for _ in ("cold", "warm")]


def compare(sources: dict[str, Path], flags: list[str], files: list[Path], runs: int) -> dict:
    """For each side and file, the medians of `answer`'s two figures."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    found = {side: {file: [] for file in files} for side in sources}
    with ExitStack() as stack:
        sides = {
            side: stack.enter_context(
                subprocess.Popen(
                    [*ANSWER, *flags, *["--compile"] * (side == "compiled")],
                    env=os.environ | {"PYTHONPATH": str(source / "src")},
                    cwd=source,
                    **pipes,
                )
            )
            for side, source in sources.items()
        }
        for number in range(runs):
            for file in files:
                for side, process in list(sides.items())[:: -1 if number % 2 else 1]:
                    print(file.resolve(), file=process.stdin, flush=True)
                    found[side][file].append(json.loads(process.stdout.readline()))
    return {
        side: [list(map(median, zip(*rounds, strict=True))) for rounds in by_file.values()]
        for side, by_file in found.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="for its tokenizer")
    parser.add_argument("--forward", action="store_true", help="run the model too, on fewer rows")
    parser.add_argument("--lone", action="store_true", help="run it on short calls, one by one")
    parser.add_argument("--compile", action="store_true", help="also run it with compiled layers")
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--answer", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    quiet_libraries()
    if arguments.answer:
        return answer(arguments.model, stubbed=not arguments.forward, compiled=arguments.compile)

    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), []
        tables = workloads.tables(arguments.files, 1000)
        arguments.forward |= arguments.compile
        if arguments.lone:
            tables, arguments.forward = {"lone": workloads.lone_calls()}, True
        for shape, table in tables.items():
            few = workloads.SHAPES.get(shape, workloads.RowCounts()).ours
            files.append(folder / f"{shape}.parquet")
            pq.write_table(table.slice(0, few) if arguments.forward else table, files[-1])
        sources = {"now": ROOT}
        if arguments.compile:
            sources["compiled"] = ROOT
            if arguments.lone:
                cold, warm = compiling_seconds(arguments.model, folder / "cache")
                print(f"Compiling takes {cold:.0f} s, and {warm:.0f} s from the compile cache.\n")
        if arguments.against:
            sources[arguments.against] = checkout_of(arguments.against, folder / "before")
        if arguments.forward:
            flags = ["--model", arguments.model, "--forward"]
        else:
            flags = ["--model", workloads.save_with_tokenizer(folder / "model", arguments.model)]
        found = compare(sources, flags, files, arguments.runs)

    def line(label: str, cells) -> None:
        print(f"| {label} | {' | '.join(cells)} |")

    line("", (file.stem for file in files))
    print("|---|" + "--:|" * len(files))
    for side, figures in found.items():
        line(f"rows/s, {side}", (f"{rows:,.{2 if rows < 100 else 0}f}" for rows, _ in figures))
    for ours, theirs in (("compiled", "now"), ("now", arguments.against)):
        if ours in found and theirs in found:
            pairs = zip(found[ours], found[theirs], strict=True)
            line(f"{ours} over {theirs}", (f"{one[0] / other[0]:.2f}" for one, other in pairs))
    line("computed tokens/s, now", (f"{tokens:,.0f}" for _, tokens in found["now"]))


if __name__ == "__main__":
    main()
