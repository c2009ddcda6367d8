"""The ways to score a table that the speed benchmark compares. Each gives one total a candidate."""

import copy
import tempfile
from collections.abc import Callable
from types import SimpleNamespace

import pyarrow as pa
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoTokenizer

from prefixscore import Scorer

FORK_BATCH = 16
# cuDNN's attention builds a plan for each new shape, which would flatter us.
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def forget(scorer) -> None:
    """Empty a scorer's or a harness's prefix cache, so that a timed run starts with nothing."""
    if shared := scorer._model.engine.shared:
        shared.forget()


def with_prefixscore(scorer: Scorer, table: pa.Table) -> list[float]:
    forget(scorer)
    return [score["log_prob"] for row in scorer(table)["scores"].to_pylist() for score in row]


def pairs_of(table: pa.Table) -> list[tuple[str, str]]:
    return [(row["prompt"], text) for row in table.to_pylist() for text in row["candidates"]]


def with_lm_eval(model, table: pa.Table) -> list[float]:
    requests = [SimpleNamespace(args=pair) for pair in pairs_of(table)]
    return [total for total, _ in model.loglikelihood(requests, disable_tqdm=True)]


class CTranslate2:
    """Its `score_batch`, on all the cores. It shares nothing."""

    def __init__(self, name: str, split: Callable, compute_type: str = "float32") -> None:
        import ctranslate2

        self._tokenizer, self._split = AutoTokenizer.from_pretrained(name), split
        threads = torch.get_num_threads()
        with tempfile.TemporaryDirectory() as folder:
            ctranslate2.converters.TransformersConverter(name).convert(folder, force=True)
            self.generators = {
                f"{workers} x {threads // workers} threads": ctranslate2.Generator(
                    folder,
                    compute_type=compute_type,
                    inter_threads=workers,
                    intra_threads=threads // workers,
                )
                for workers in {1, threads}
            }
        torch.set_num_threads(threads)  # CTranslate2 changes OpenMP's count, which torch shares

    def __call__(self, generator, table: pa.Table) -> list[float]:
        paths, starts = [], []
        for row in table.to_pylist():
            own, own_starts = self._split(**row)
            paths, starts = paths + own, starts + own_starts
        tokens = list(map(self._tokenizer.convert_ids_to_tokens, paths))
        results = generator.score_batch(
            tokens, max_batch_size=512, batch_type="tokens", max_input_length=0
        )
        return [sum(one.log_probs[start - 1 :]) for one, start in zip(results, starts, strict=True)]


class KVFork:
    """What a careful transformers user writes: run each prompt once, copy its cache, and run the
    candidates in padded batches, sorted by length."""

    def __init__(self, model, tokenizer) -> None:
        self.model, self.tokenizer = model.eval(), tokenizer

    @sdpa_kernel(NOT_CUDNN)
    def __call__(self, table: pa.Table) -> list[float]:
        return [total for row in table.to_pylist() for total in self._score_row(**row)]

    def split(self, prompt: str, candidates: list[str]) -> tuple[list[list[int]], list[int]]:
        """Each candidate's whole path, and where its tokens start."""
        alone, *paths = self.tokenizer([prompt, *(prompt + c for c in candidates)])["input_ids"]
        differences = (
            (i for i, pair in enumerate(zip(alone, path, strict=False)) if pair[0] != pair[1])
            for path in paths
        )
        return paths, [next(found, len(alone)) for found in differences]

    @torch.inference_mode()
    def _score_row(self, prompt: str, candidates: list[str]) -> list[float]:
        paths, starts = self.split(prompt, candidates)
        fork, device = min(starts), self.model.device
        output = self.model(torch.tensor([paths[0][:fork]], device=device), logits_to_keep=1)
        first = output.logits[0, -1].float().log_softmax(-1)
        values = [[value] for value in first[[path[fork] for path in paths]].tolist()]
        # Releases of transformers differ in what they call the cache.
        [(keyword, cache)] = (item for item in output.items() if item[0] != "logits")

        longer = [index for index, path in enumerate(paths) if len(path) > fork + 1]
        longer.sort(key=lambda index: len(paths[index]))
        for begin in range(0, len(longer), FORK_BATCH):
            batch = longer[begin : begin + FORK_BATCH]
            endings = [torch.tensor(paths[index][fork:]) for index in batch]
            ids = torch.nn.utils.rnn.pad_sequence(endings, batch_first=True).to(device)
            forked = copy.deepcopy(cache)
            forked.reorder_cache(torch.zeros(len(batch), dtype=torch.long, device=device))
            logits = self.model(ids[:, :-1], **{keyword: forked}).logits
            picked = logits.float().log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].tolist()
            for index, ending, row in zip(batch, endings, picked, strict=True):
                values[index] += row[: len(ending) - 1]
        return [sum(row[start - fork :]) for row, start in zip(values, starts, strict=True)]
