"""How many operations one pass would launch on a GPU, counted on the meta device.

python -m benchmarks.launches [PARQUET...]

The model has Qwen3.5-0.8B's shape and is not compiled. Views launch nothing and are left out.
"""

import argparse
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

TOKENS, ROWS = 16384, 400


class Counting(TorchDispatchMode):
    launches = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        # An operator that is made of others, such as `matmul`, is counted by its parts.
        with self:
            if (result := operator.decompose(*args, **kwargs or {})) is not NotImplemented:
                return result
        result = operator(*args, **kwargs or {})
        on_device = any(getattr(leaf, "is_meta", False) for leaf in tree_leaves(result))
        is_free = operator.is_view or operator._opname.endswith(("empty", "_unsafe_view"))
        self.launches += on_device and not is_free
        return result


def on_meta(model, tokens: int) -> PackedMode:
    backbone = Backbone(model.to("meta"))
    backbone._linear_head = LinearHead(backbone.head.weight, None)  # checking it needs values
    return PackedMode(backbone, Budget(tokens), Stats(), kernel=fused.FusedKernel)


@torch.inference_mode()
def count(mode: PackedMode, fans: list[Fan], tokens: int | None = None) -> int:
    """The launches for the first `tokens` nodes of their forest."""
    run = mode.start(scoring_forest(fans))
    nodes = np.arange(len(run.forest))
    with mock.patch.object(fused, "_launch") as launch, Counting() as counting:
        run.compute(nodes[:tokens], nodes[tokens:] if tokens else nodes[:0])
    run.close()
    return counting.launches + launch.call_count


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
        launches = count(mode, [fan_of(**row) for row in own], TOKENS)
        tokens = stats.computed_tokens
        print(f"| {name} | {tokens:,} | {launches:,} | {launches / tokens:.2f} |")


if __name__ == "__main__":
    main()
