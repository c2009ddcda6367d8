"""Time perplexity, pairs and rerank against what people run today, taking turns in one run.

python -m benchmarks.tasks [perplexity] [pairs] [rerank] [encoder]
"""

import argparse
import random
import tempfile
import time
from statistics import median
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.contenders import forget
from benchmarks.workloads import WORDS
from prefixscore import Scorer
from prefixscore._engine.hf.precision import float32_tolerance
from prefixscore.tasks import PairsTask, PerplexityTask, RerankTask

DRAW = random.Random(0)
BATCH_SIZES = (1, 4)
ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def words(count: int) -> str:
    return "".join(f" {word}" for word in DRAW.choices(WORDS, k=count))


def ours(scorer: Scorer, table: pa.Table, *columns: str):
    def run():
        forget(scorer)
        found = scorer(table)
        return np.array([found[name].to_pylist() for name in columns]).ravel()

    return run


def perplexity(model: str, _: str):
    """Sixteen documents of 20 to 1,500 tokens, evenly spread on a log scale, in windows of 512."""
    from lm_eval.models.huggingface import HFLM

    texts = [words(round(length)) for length in np.geomspace(20, 1500, 16)]
    DRAW.shuffle(texts)
    requests = [SimpleNamespace(args=(text,)) for text in texts]
    harness = HFLM(model, device="cpu", dtype="float32", max_length=512)

    def theirs(batch_size):
        harness.batch_size_per_gpu = batch_size
        return harness.loglikelihood_rolling(requests, disable_tqdm=True)

    scorer = Scorer(model, task=PerplexityTask(window=512), device="cpu")
    return ours(scorer, pa.table({"text": texts}), "log_prob"), theirs


def pairs(model: str, _: str):
    """Twelve prompts of 160 tokens, each with two replies of 40."""
    table = pa.table(
        {
            name: [words(size) for _ in range(12)]
            for name, size in (("prompt", 160), ("chosen", 40), ("rejected", 40))
        }
    )
    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(model)

    @torch.inference_mode()
    def theirs(batch_size):
        rows, totals = table.to_pylist(), []
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows]
        for ids in tokenizer(texts, return_tensors="pt")["input_ids"].split(batch_size):
            logits = module(ids, use_cache=False, logits_to_keep=41).logits[:, :-1]
            totals += logits.log_softmax(-1).gather(2, ids[:, -40:, None]).sum((1, 2)).tolist()
        return totals

    scorer = Scorer(model, task=PairsTask(no_end_turn=True), device="cpu")
    return ours(scorer, table, "chosen_score", "rejected_score"), theirs


def rerank(model: str, folder: str):
    """An instruction and a query of 100 tokens, over 50 documents of 60 to 100."""
    from sentence_transformers import CrossEncoder

    saved = CrossEncoder(model, prompts={"own": words(80)}, default_prompt_name="own")
    saved.tokenizer.pad_token = saved.tokenizer.eos_token
    saved.save_pretrained(folder, create_model_card=False)
    encoder = CrossEncoder(folder, device="cpu", model_kwargs={"dtype": torch.float32})
    query, documents = words(20), [words(DRAW.randint(60, 100)) for _ in range(50)]

    def theirs(batch_size):
        return encoder.predict([(query, text) for text in documents], batch_size=4 * batch_size)

    table = pa.table({"query": [query], "documents": [documents]})
    return ours(Scorer(folder, task=RerankTask(), device="cpu"), table, "relevance"), theirs


def encoder(*_: str):
    """Three queries, each over 50 documents of 30 to 300 words, evenly spread on a log scale."""
    from sentence_transformers import CrossEncoder

    lengths = np.geomspace(30, 300, 150).round().astype(int).tolist()
    DRAW.shuffle(lengths)
    rows = [{"query": words(8), "documents": list(map(words, lengths[n::3]))} for n in range(3)]
    texts = [(row["query"], document) for row in rows for document in row["documents"]]
    model, scorer = CrossEncoder(ENCODER, device="cpu"), Scorer(ENCODER, device="cpu")

    def theirs(batch_size):
        return model.predict(texts, batch_size=8 * batch_size)

    return lambda: np.ravel([row["relevance"] for row in scorer(rows)]), theirs


def timed(function, *arguments):
    started = time.perf_counter()
    return np.array(function(*arguments)), time.perf_counter() - started


def main() -> None:
    jobs = {job.__name__: job for job in (perplexity, pairs, rerank, encoder)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(jobs))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    print(
        "| Job | Our seconds | Theirs | Times as fast | Largest difference |\n|---|--:|--:|--:|--:|"
    )
    for name in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            run_ours, run_theirs = jobs[name](arguments.model, folder)
            sizes, seconds = BATCH_SIZES, []
            for _ in range(arguments.runs):
                found, own = timed(run_ours)
                tried = {size: timed(run_theirs, size) for size in sizes}
                sizes = [min(tried, key=lambda size: tried[size][1])]  # their best, from now on
                expected, other = tried[sizes[0]]
                seconds.append((own, other))
        if not (np.abs(found - expected) <= float32_tolerance(expected)).all():
            raise SystemExit(f"{name}: the results differ by {np.abs(found - expected).max():.2g}.")
        own, other = (median(column) for column in zip(*seconds, strict=True))
        figures = (
            f"{own:.1f} | {other:.1f} | {other / own:.2f} | {np.abs(found - expected).max():.1g}"
        )
        print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
