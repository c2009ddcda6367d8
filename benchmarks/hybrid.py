"""What a hybrid model would launch and allocate on a GPU, counted on the meta device.

python -m benchmarks.hybrid [PARQUET...]

The model has Qwen3.5-0.8B's shape and is not compiled. Views launch nothing and are left out.
Memory is the most that tensors take at once, beside the weights, with no prefix cache.
"""

import argparse
import weakref
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM

from benchmarks import workloads
from prefixscore._engine.device.memory import Budget
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels import fused
from prefixscore._engine.kernels.head import LinearHead
from prefixscore._engine.packed.mode import PackedMode
from prefixscore._engine.trie.fans import Fan, Stats
from prefixscore._engine.trie.forest import scoring_forest
from prefixscore._engine.trie.ragged import Ragged
from prefixscore._model import quiet_libraries

TOKENS, ROWS, CANDIDATES = 16384, 400, (77, 770, 7700)


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.launches, self.peak_bytes, self._bytes, self._seen = 0, 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # An operator that is made of others, such as `matmul`, is counted by its parts.
        with self:
            if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = operator(*args, **kwargs or {})
        on_device = [leaf for leaf in tree_leaves(result) if getattr(leaf, "is_meta", False)]
        if on_device and not operator.is_view:
            self.launches += not operator._opname.endswith(("empty", "_unsafe_view"))
            for storage in {tensor.untyped_storage() for tensor in on_device} - {*self._seen}:
                self._seen.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def launch(self, *_, **__) -> None:
        self.launches += 1

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak_bytes = max(self.peak_bytes, self._bytes)


def on_meta(model, tokens: int) -> PackedMode:
    backbone = Backbone(model.to("meta"))
    backbone._linear_head = LinearHead(backbone.head.weight, None)  # checking it needs values
    return PackedMode(backbone, Budget(tokens), Stats(), kernel=fused.FusedKernel)


@torch.inference_mode()
def count(mode: PackedMode, fans: list[Fan], tokens: int | None = None) -> Counting:
    """Compute the first `tokens` nodes of their forest."""
    run = mode.start(scoring_forest(fans))
    nodes = np.arange(len(run.forest))
    with Counting() as counting, mock.patch.object(fused, "_launch", counting.launch):
        run.compute(nodes[:tokens], nodes[tokens:] if tokens else nodes[:0])
    run.close()
    return counting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="default: generated rows")
    quiet_libraries()
    tables = workloads.tables(parser.parse_args().files, ROWS)
    rows = {name: table.to_pylist() for name, table in tables.items()}
    texts = [t for own in rows.values() for row in own for t in (row["prompt"], *row["candidates"])]
    config = workloads.config_of(workloads.QWEN35_08B, dtype=torch.float16)
    tokenizer = workloads.trained_tokenizer(texts, config.vocab_size)
    with torch.device("meta"):
        mode = on_meta(AutoModelForCausalLM.from_config(config), TOKENS)

    def fan_of(prompt: str, candidates: list[str]) -> Fan:
        stem, *branches = map(np.int32, tokenizer([prompt, *candidates])["input_ids"])
        return Fan(stem, Ragged.of(branches))

    print("| | Tokens | Launches | For each token |\n|---|--:|--:|--:|")
    for name, own in rows.items():
        mode.stats = stats = Stats()
        launches = count(mode, [fan_of(**row) for row in own], TOKENS).launches
        tokens = stats.computed_tokens
        print(f"| {name} | {tokens:,} | {launches:,} | {launches / tokens:.2f} |")

    print("\n| Candidates | Peak memory over two passes, MiB |\n|--:|--:|")
    stems = [fan_of(**row).stem for row in next(iter(rows.values()))]
    for candidates in CANDIDATES:
        labels = np.random.default_rng(0).integers(0, 200, (candidates, 4), np.int32)
        fans = [Fan(stem, Ragged.of(list(labels))) for stem in stems[: TOKENS // candidates]]
        print(f"| {candidates} | {count(mode, fans, 2 * TOKENS).peak_bytes >> 20:,} |")


if __name__ == "__main__":
    main()
