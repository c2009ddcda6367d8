"""Time --dtype int16 against float32, and on `solo` against the fastest rivals, in one run.

python -m benchmarks.int16 [PARQUET...] [--llama-cpp PREFIX]
"""

import argparse
import json
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import pyarrow as pa
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from benchmarks import workloads
from benchmarks.contenders import CTranslate2, KVFork, forget, with_lm_eval, with_prefixscore
from benchmarks.llama_cpp import LlamaCpp
from prefixscore import Scorer

FLOAT32, INT16, LM_EVAL = "prefixscore, float32", "prefixscore, int16", "lm-eval, float32"


def one_by_one(scorer: Scorer, table: pa.Table) -> list[float]:
    forget(scorer)
    return [score.log_prob for row in table.to_pylist() for score in scorer.score(**row)]


def rivals(name: str, llama_cpp: Path | None, stack: ExitStack) -> dict:
    """For each rival, a scoring function for each setting that is worth trying."""
    from lm_eval.models.huggingface import HFLM

    module = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    split = KVFork(module, AutoTokenizer.from_pretrained(name)).split
    found, cores = {LM_EVAL: {}}, torch.get_num_threads()
    for size in (4, 8):
        model = HFLM(name, device="cpu", dtype="float32", batch_size=size)
        found[LM_EVAL][f"batches of {size}"] = partial(with_lm_eval, model)
    for dtype in ("float32", "int8"):
        ct2 = CTranslate2(name, split, dtype)
        ways = {layout: partial(ct2, generator) for layout, generator in ct2.generators.items()}
        found[f"CTranslate2, {dtype}"] = ways
    if llama_cpp:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        llama = stack.enter_context(LlamaCpp(llama_cpp, module, split, folder))
        for dtype in ("float32", "int8"):
            found[f"llama.cpp, {dtype}"] = {
                f"{workers} x {cores // workers} threads": llama.scorer(
                    dtype, workers, cores // workers
                )
                for workers in {1, cores}
            }
    return found


def measure(contenders: dict, table: pa.Table, runs: int) -> dict:
    """They take turns. After the first round, each goes on at its best setting only."""
    warm_up = pa.table({"prompt": ["One two"], "candidates": [[" three four", " five"]]})
    rates, totals, settings = {name: [] for name in contenders}, {}, {}
    for number in range(runs):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            tried = {}
            for setting in [settings[name]] if number else contenders[name]:
                contenders[name][setting](warm_up)
                started = time.perf_counter()
                totals[name] = np.array(contenders[name][setting](table))
                tried[setting] = len(table) / (time.perf_counter() - started)
            settings[name] = max(tried, key=tried.get)
            rates[name].append(tried[settings[name]])
    return {
        name: {
            "setting": settings[name],
            "rows_per_second": rates[name],
            "int16_is_faster_by": median(rates[INT16]) / median(rates[name]),
            "mean_error": np.abs(totals[name] - totals[FLOAT32]).mean(),
        }
        for name in contenders
    }


def report(shape: str, result: dict) -> None:
    for name, found in result.items():
        # lm-eval also scores the newline that ends a prompt.
        error = "" if name in (FLOAT32, LM_EVAL) else f"{found['mean_error']:.2g}"
        rate, gain = median(found["rows_per_second"]), found["int16_is_faster_by"]
        print(f"| {shape} | {name} | {found['setting']} | {rate:.3g} | {gain:.2f} | {error} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--scale", type=float, default=1, help="times the rows")
    parser.add_argument("--llama-cpp", type=Path, metavar="PREFIX", help="where it is installed")
    parser.add_argument("--json", type=Path, help="also write the figures here")
    arguments = parser.parse_args()
    logging.set_verbosity_error()
    logging.disable_progress_bar()

    scorers = {
        name: Scorer(arguments.model, device="cpu", dtype=dtype)
        for name, dtype in ((FLOAT32, "float32"), (INT16, "int16"))
    }
    tables = workloads.tables(arguments.files, 1000) | {"lone": workloads.lone_calls()}
    results = {}
    print("| | | setting | rows/s | int16 is faster by | mean error |\n|---|---|---|--:|--:|--:|")
    for shape, table in tables.items():
        usual = workloads.SHAPES.get(shape, workloads.RowCounts()).ours
        rows = max(1, round(usual * arguments.scale))
        score = one_by_one if shape == "lone" else with_prefixscore
        contenders = {name: {"": partial(score, scorer)} for name, scorer in scorers.items()}
        with ExitStack() as stack:
            if shape == "solo":  # elsewhere they would compute every shared prefix again
                contenders |= rivals(arguments.model, arguments.llama_cpp, stack)
            results[shape] = measure(contenders, table.slice(0, rows), arguments.runs)
        report(shape, results[shape])
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
