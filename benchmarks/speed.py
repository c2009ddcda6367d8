"""Time prefixscore against a KV fork and lm-eval's hf model, taking turns in one run.

python -m benchmarks.speed [PARQUET...]
"""

import argparse
import importlib.util
import json
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import torch
from torch.nn.attention import sdpa_kernel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks import workloads
from benchmarks.contenders import (
    NOT_CUDNN,
    CTranslate2,
    KVFork,
    forget,
    with_lm_eval,
    with_prefixscore,
)
from benchmarks.efficiency import forest_of, matrix_rate, necessary_flops
from prefixscore import Scorer

OURS, HARNESS, FORK, LM_EVAL = "prefixscore", "prefixscore in lm-eval", "KV fork", "lm-eval"
CT2 = "CTranslate2"


class Field:
    """All contenders, loaded on one device in one dtype."""

    def __init__(self, name: str, device: str, batch_sizes: list[int], sharing: str) -> None:
        self.scorer = Scorer(name, device=device, sharing=sharing)
        info = self.scorer.info
        self.device, self.dtype = torch.device(info.device), getattr(torch, info.dtype)
        module = AutoModelForCausalLM.from_pretrained(name, dtype=self.dtype).to(self.device)
        self.fork = KVFork(module, AutoTokenizer.from_pretrained(name))
        self.ct2: CTranslate2 | None = None
        self.batch_sizes, self.hf, self.harness = batch_sizes, None, None
        if batch_sizes and importlib.util.find_spec("lm_eval"):
            from lm_eval.models.huggingface import HFLM

            from prefixscore.harness import PrefixScoreLM

            self.hf = HFLM(name, device=str(self.device), dtype=self.dtype)
            self.harness = PrefixScoreLM(name, device=device, sharing=sharing)

    def entries(self, table: pa.Table, counts: workloads.RowCounts) -> dict:
        """For each contender, its rows and a function that scores them."""
        entries = {
            OURS: (table, partial(with_prefixscore, self.scorer)),
            FORK: (table.slice(0, counts.kv_fork), self.fork),
        }
        if self.hf:
            entries[HARNESS] = (table, self._through_harness)
            for size in self.batch_sizes:
                entries[f"{LM_EVAL} {size}"] = (
                    table.slice(0, counts.lm_eval),
                    partial(self._hf, size),
                )
        if self.ct2 and len(table["candidates"][0]) == 1:  # it shares nothing
            for layout, generator in self.ct2.generators.items():
                entries[f"{CT2} {layout}"] = (table, partial(self.ct2, generator))
        return entries

    def same_tokens(self, table: pa.Table) -> np.ndarray:
        """For each candidate, whether lm-eval's rule scores the tokens that ours does."""
        same = []
        for row in table.to_pylist():
            for text, path, start in zip(row["candidates"], *self.fork.split(**row), strict=True):
                same.append(
                    self.hf._encode_pair(row["prompt"], text) == (path[:start], path[start:])
                )
        return np.array(same)

    @sdpa_kernel(NOT_CUDNN)
    def _hf(self, batch_size: int, table: pa.Table) -> list[float]:
        self.hf.batch_size_per_gpu = batch_size
        return with_lm_eval(self.hf, table)

    def _through_harness(self, table: pa.Table) -> list[float]:
        forget(self.harness)
        return with_lm_eval(self.harness, table)


def measure(field: Field, table: pa.Table, counts: workloads.RowCounts, runs: int) -> dict:
    entries = field.entries(table, counts)
    warm_up = pa.table({"prompt": ["One two"], "candidates": [[" three four", " five"]]})
    for _, score in entries.values():
        score(warm_up if field.device.type == "cpu" else table.slice(0, 1))
    rates = {name: [] for name in entries}
    forest, totals, efficiencies = forest_of(field.scorer, table), {}, []
    flops, computed = necessary_flops(field.scorer, forest), field.scorer.stats.computed_tokens
    for _ in range(runs):
        before = matrix_rate(field.device, field.dtype)
        for name, (rows, score) in entries.items():
            started = time.perf_counter()
            totals[name] = np.array(score(rows))
            seconds = time.perf_counter() - started
            rates[name].append(len(rows) / seconds)
            if name == OURS:
                peak = (before + matrix_rate(field.device, field.dtype)) / 2
                efficiencies.append(flops / seconds / peak)
        # After the first round, a rival goes on at its best setting only.
        for rival in (LM_EVAL, CT2):
            tried = [name for name in entries if name.startswith(rival)]
            for name in sorted(tried, key=lambda name: rates[name][0])[:-1]:
                del entries[name]

    best = next((name for name in entries if name.startswith(LM_EVAL)), None)
    differences = {FORK: _difference(field, totals[OURS], totals[FORK])}
    if ct2 := next((name for name in entries if name.startswith(CT2)), None):
        differences[CT2] = _difference(field, totals[OURS], totals[ct2])
    if best:
        differences[HARNESS] = _difference(field, totals[HARNESS], totals[best])
        same = field.same_tokens(entries[best][0])
        if same.any():
            ours = totals[OURS][: len(same)][same]
            differences[LM_EVAL] = _difference(field, ours, totals[best][same])
    return {
        "rows": len(table),
        "rows_per_second": {{best: LM_EVAL, ct2: CT2}.get(n, n): median(rates[n]) for n in entries},
        "tokens_per_node": (field.scorer.stats.computed_tokens - computed) / runs / len(forest),
        "efficiency": median(efficiencies),
        "largest_difference": differences,
        "all_runs": rates,
    }


def _difference(field: Field, ours: np.ndarray, theirs: np.ndarray) -> float:
    difference = np.abs(ours[: len(theirs)] - theirs)
    # Half precision drifts on both sides; `prefixscore verify` is the exact check there.
    fixed, relative = (1e-3, 1e-4) if field.dtype == torch.float32 else (0.5, 0.02)
    if not (difference <= fixed + relative * np.abs(theirs)).all():
        raise SystemExit(f"The contenders disagree by up to {difference.max():.3g} nats.")
    return float(difference.max())


def report(results: dict) -> None:
    def line(label: str, cell) -> None:
        print(f"| {label} | " + " | ".join(cell(result) for result in results.values()) + " |")

    def rate(result: dict, name: str) -> float:
        return result["rows_per_second"][name]

    names = [name for name in next(iter(results.values()))["rows_per_second"] if name != CT2]
    print("| | " + " | ".join(results) + " |\n|---|" + "--:|" * len(results))
    for name in names:
        line(f"{name}, rows/s", lambda r, name=name: f"{rate(r, name):.3g}")
    for name in (name for name in (LM_EVAL, FORK) if name in names):
        line(f"times {name}", lambda r, name=name: f"{rate(r, OURS) / rate(r, name):.3g}")
    if HARNESS in names:
        line("speed kept in lm-eval", lambda r: f"{rate(r, HARNESS) / rate(r, OURS):.0%}")
    for shape, result in results.items():
        if theirs := result["rows_per_second"].get(CT2):
            ratio = f"{rate(result, OURS) / theirs:.3g}"
            line(f"times {CT2} on {shape}", lambda r, own=result, ratio=ratio: ratio * (r is own))
    line("computed tokens over the trie's nodes", lambda r: f"{r['tokens_per_node']:.2f}")
    line("efficiency", lambda r: f"{r['efficiency']:.0%}")
    line("largest difference, nats", lambda r: f"{max(r['largest_difference'].values()):.1g}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--hybrid", action="store_true", help="random weights, like Qwen3.5's")
    parser.add_argument("--sharing", default="auto")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, help="times the rows; default 1, or 16 on cuda")
    parser.add_argument("--lm-eval-batch-sizes", type=int, nargs="*", default=[4, 8])
    parser.add_argument("--ctranslate2", action="store_true", help="on rows of one candidate")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    scale = arguments.scale or (16 if arguments.device.startswith("cuda") else 1)
    tables, counts = {}, {}
    paths = {path.stem: path for path in arguments.files} or dict.fromkeys(workloads.SHAPES)
    for name, path in paths.items():
        usual = vars(workloads.SHAPES.get(name, workloads.RowCounts())).values()
        counts[name] = workloads.RowCounts(*(max(1, round(rows * scale)) for rows in usual))
        rows = counts[name].ours
        tables[name] = workloads.read(path, rows) if path else workloads.generate(name, rows)

    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model
        if arguments.hybrid:
            model = workloads.save_with_tokenizer(Path(folder), model, workloads.HYBRID_130M)
        field = Field(model, arguments.device, arguments.lm_eval_batch_sizes, arguments.sharing)
        if arguments.ctranslate2:
            field.ct2 = CTranslate2(model, field.fork.split)
        info = field.scorer.info
        print(f"{info.device}, {info.dtype}, {info.mode}, {info.kernel}: {info.reason}")
        results = {}
        for name, table in tables.items():
            results[name] = measure(field, table, counts[name], arguments.runs)
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1) + "\n")
    report(results)


if __name__ == "__main__":
    main()
