"""How close a run comes to the machine's rate on a plain matrix product."""

import time

import numpy as np
import pyarrow as pa
import torch

from prefixscore import Scorer
from prefixscore._engine.trie.forest import Forest, scoring_forest
from prefixscore.tasks import ScoreTask


def forest_of(scorer: Scorer, table: pa.Table) -> Forest:
    requests = scorer.prepare(ScoreTask(), table.to_pylist())
    return scoring_forest([request.row.fan for request in requests])


def necessary_flops(scorer: Scorer, forest: Forest) -> float:
    """The weights on every node, the head on read nodes, and attention over ancestors."""
    backbone = scorer._model.engine.backbone
    config = backbone.config
    layers = [m for m in backbone.body.modules() if not isinstance(m, torch.nn.Embedding)]
    weights = sum(p.numel() for m in layers for p in m.parameters(recurse=False) if p.dim() > 1)
    heads = config.num_attention_heads
    width = heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    kinds = getattr(config, "layer_types", None) or []
    attending = config.num_hidden_layers - kinds.count("linear_attention")
    return (
        2.0 * weights * len(forest)
        + 2.0 * backbone.head.weight.numel() * len(np.unique(forest.reads))
        + 4.0 * attending * width * float((forest.depth + 1).sum())
    )


def matrix_rate(device: torch.device, dtype: torch.dtype, seconds: float = 1.0) -> float:
    """FLOP/s of a square product that is large enough to run at full speed."""
    size = 1024 if device.type == "cpu" else 8192
    a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
    torch.mm(a, b, out=out)[0, 0].item()
    started, products = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for _ in range(8):
            torch.mm(a, b, out=out)
        out[0, 0].item()  # waits for a GPU
        products += 8
    return products * 2 * size**3 / (time.perf_counter() - started)
