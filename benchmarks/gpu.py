"""Tokens a second on a GPU, and their share of its matrix rate: eager, compiled and a KV fork.

python -m benchmarks.gpu [PARQUET...]

The models have the shapes of Qwen3 and of the hybrid Qwen3.5, and random weights, so nothing is
downloaded. Rows are handed in as a job's actor gets them, two parts at once. Tokenising and the
output columns are timed.
"""

import argparse
import gc
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import transformers

from benchmarks import workloads
from benchmarks.contenders import KVFork, forget
from benchmarks.efficiency import forest_of, matrix_rate, necessary_flops
from prefixscore import Scorer
from prefixscore._batch.parts import PARTS_IN_A_GPU_ACTOR
from prefixscore._engine.device.memory import free_bytes
from prefixscore._model import quiet_libraries


@dataclass(frozen=True)
class Size:
    shape: dict
    tokens: int
    """About how many each timed run computes."""


SIZES = {
    "0.6B": Size(workloads.QWEN3_06B, 1_200_000),
    "8B": Size(workloads.QWEN3_8B, 100_000),
    "hybrid-0.8B": Size(workloads.QWEN35_08B, 600_000),
    "tiny": Size(workloads.TINY, 3_000),  # these two try the script without a GPU
    "hybrid-tiny": Size(workloads.TINY_HYBRID, 3_000),
}
PARTS, SAMPLED_ROWS, FORKED_ROWS = 6, 256, 8
MOST_DIFFERENCE = 0.02  # nats a token, in half precision on both sides


class Field:
    """The three contenders, over one copy of the weights."""

    def __init__(self, shape: dict, texts: list[str], device: torch.device) -> None:
        torch.manual_seed(0)
        config = workloads.config_of(shape, dtype=torch.float16)
        with device:
            module = transformers.AutoModelForCausalLM.from_config(config)
        tokenizer = workloads.trained_tokenizer(texts, config.vocab_size)
        self.fork, self.scorers, self.load_seconds = KVFork(module, tokenizer), {}, {}
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch("prefixscore._model.weights.load_weights", return_value=(module, [])),
        ):
            config.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            for name, compile in (("Eager", "off"), ("Compiled", "on")):
                started = time.perf_counter()
                scorer = Scorer(folder, device=str(device), dtype="half", compile=compile)
                self.scorers[name], self.load_seconds[name] = scorer, time.perf_counter() - started
                if scorer.info.fallback or not scorer.info.kernel:
                    raise SystemExit(scorer.info.fallback or scorer.info.reason)


def in_parts(scorer: Scorer, parts: list[pa.Table]) -> np.ndarray:
    forget(scorer)
    with ThreadPoolExecutor(PARTS_IN_A_GPU_ACTOR) as pool:
        scores = pa.concat_tables(pool.map(scorer, parts))["scores"]
    return pc.struct_field(pc.list_flatten(scores), "length_normalized_log_prob").to_numpy()


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def rows_for(scorer: Scorer, source: Path | str, tokens: int) -> pa.Table:
    """A file's rows are repeated if need be, each time with another first word."""

    def first(rows: int) -> pa.Table:
        if isinstance(source, str):
            return workloads.generate(source, rows)
        own = workloads.read(source, rows).to_pylist()
        again = ((number // len(own), own[number % len(own)]) for number in range(rows))
        return pa.Table.from_pylist([row | {"prompt": f"{n}. {row['prompt']}"} for n, row in again])

    each = len(forest_of(scorer, first(SAMPLED_ROWS))) / SAMPLED_ROWS
    return first(max(PARTS, round(tokens / each)))


def measure(field: Field, table: pa.Table, peak: float, runs: int) -> dict[str, str]:
    eager, size = field.scorers["Eager"], -(-len(table) // PARTS)
    parts = [table.slice(start, size) for start in range(0, len(table), size)]
    forest, few = forest_of(eager, table), table.slice(0, FORKED_ROWS)
    flops, seconds, found = necessary_flops(eager, forest), {}, {}
    for scorer in field.scorers.values():
        scorer(table.slice(0, SAMPLED_ROWS))
    field.fork(few.slice(0, 1))
    for _ in range(runs):
        for name, scorer in field.scorers.items():
            found[name], taken = timed(in_parts, scorer, parts)
            seconds.setdefault(name, []).append(taken)
        totals, taken = timed(field.fork, few)
        seconds.setdefault("KV fork", []).append(taken * len(table) / len(few))

    counts = np.diff(forest.offsets)[: len(totals)]
    difference = max(
        np.abs(found["Compiled"] - found["Eager"]).max(),
        np.abs(found["Compiled"][: len(totals)] - totals / counts).max(),
    )
    if not difference <= MOST_DIFFERENCE:
        raise SystemExit(f"The contenders disagree by up to {difference:.3g} nats a token.")
    taken = {name: median(values) for name, values in seconds.items()}
    return {
        **{
            f"{name}, tokens/s": f"{float(f'{len(forest) / s:.3g}'):,.0f}"
            for name, s in taken.items()
        },
        **{
            f"{name}, share of the matrix rate": f"{flops / taken[name] / peak:.0%}"
            for name in found
        },
        "Compiled, rows/s": f"{len(table) / taken['Compiled']:,.0f}",
        "Compiled over eager": f"{taken['Eager'] / taken['Compiled']:.2f}",
        "Compiled over the KV fork": f"{taken['KV fork'] / taken['Compiled']:.0f}",
    }


def report(name: str, sources: dict[str, Path | str], device: torch.device, runs: int) -> None:
    size, files = SIZES[name], [path for path in sources.values() if isinstance(path, Path)]
    rows = pa.concat_tables(workloads.tables(files, SAMPLED_ROWS).values()).to_pylist()
    texts = [text for row in rows for text in (row["prompt"], *row["candidates"])]
    field = Field(size.shape, texts, device)
    eager, peak = field.scorers["Eager"], matrix_rate(device, torch.float16)
    tables = (rows_for(eager, source, size.tokens) for source in sources.values())
    results = [measure(field, table, peak, runs) for table in tables]
    print(
        f"\n{name} in {eager.info.dtype}. A square product runs at {peak / 1e12:.0f} TFLOP/s. "
        f"Loading with compiling took {field.load_seconds['Compiled']:.0f} s.\n"
    )
    print(f"| {name} | {' | '.join(sources)} |\n|---|" + "--:|" * len(sources))
    for label in results[0]:
        print(f"| {label} | {' | '.join(result[label] for result in results)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["0.6B", "8B", "hybrid-0.8B"])
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    quiet_libraries()
    device = arguments.device
    if device.type == "cuda" and not torch.cuda.is_available():
        raise SystemExit("There is no GPU here. --device cpu --sizes tiny tries the script.")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    sources = {file.stem: file for file in arguments.files} or {s: s for s in workloads.SHAPES}
    for name in arguments.sizes:
        config = workloads.config_of(SIZES[name].shape)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        if device.type == "cuda" and 2.6 * model.num_parameters() > free_bytes(device):
            print(f"\n{name} is left out: it does not fit on this GPU.")
            continue
        report(name, sources, device, arguments.runs)
        gc.collect()
        torch.cuda.empty_cache()


if __name__ == "__main__":
    main()
