from itertools import groupby
from types import SimpleNamespace

import numpy as np
import torch
from hypothesis import strategies as st

from prefixscore._engine.engine import Engine
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.trie.fans import Contest, Fan, Stats
from prefixscore._engine.trie.ragged import Ragged
from tests.support import eager_log_probs, near, tiny_module

_LAYERS = {"layer_types": ["linear_attention", "full_attention"]}
DELTA = _LAYERS | {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "head_dim": 16}
_MAMBA = _LAYERS | {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_n_groups": 2, "mamba_d_state": 4}
_MAMBA |= {"mamba_chunk_size": 16, "num_local_experts": 0, "shared_intermediate_size": 48}
HYBRIDS = {
    "delta rule": ("qwen3_5_text", DELTA),
    "Mamba 2": ("granitemoehybrid", _MAMBA),
    "convolution": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}


def hybrid(name="delta rule", **options):
    """It decays slowly, or a wrong state would fade at once."""
    kind, own = HYBRIDS[name]
    module = tiny_module(kind, **own | options)
    for key, weight in module.named_parameters():
        if key.endswith("A_log"):
            weight.data.uniform_(-5, -2)
        elif "conv" in key and key.endswith("bias"):
            weight.data.normal_(0, 0.2)
    return module


def make_engine(module, *, share=True, budget=None, cache_bytes=0, lanes=1, compile="off"):
    """Even tiny forests run in its lanes, as long as torch has that many threads."""
    threads = torch.get_num_threads()
    torch.set_num_threads(lanes)
    try:
        engine = Engine(
            Backbone(module),
            Stats(),
            share=share,
            budget=budget,
            cache_bytes=cache_bytes,
            compile=compile,
        )
    finally:
        torch.set_num_threads(threads)
    if engine.method.kernel:
        engine.shared.fewest_in_a_lane = 1
    return engine


def path(tokens, start=1):
    """Tokens that are scored from `start` on."""
    return SimpleNamespace(tokens=np.array(tokens, np.int32), start=start)


def fans_of(paths):
    """Neighbours with the same stem make one fan."""
    return [
        Fan(np.array(stem, np.int32), Ragged.of([p.tokens[p.start :] for p in alike]))
        for stem, alike in groupby(paths, lambda p: p.tokens[: p.start].tolist())
    ]


def by_path(scores):
    """Each branch's `log_probs` and `greedy`, or None if it was left unfinished."""
    spans = map(slice, scores.offsets[:-1], scores.offsets[1:])
    return [
        SimpleNamespace(log_probs=scores.log_probs[span], greedy=scores.greedy[span])
        if finished
        else None
        for span, finished in zip(spans, scores.finished, strict=True)
    ]


def score_paths(engine, paths):
    return by_path(engine.score(fans_of(paths)))


def search_rows(engine, rows, keep):
    """Each row's paths have one stem."""
    found = iter(by_path(engine.score([Contest(*fans_of(row), keep) for row in rows])))
    return [[next(found) for _ in row] for row in rows]


def assert_as_eager(engine, module, paths, close=near):
    for p, scores in zip(paths, score_paths(engine, paths), strict=True):
        assert scores.log_probs == close(eager_log_probs(module, p.tokens, p.start))


def assert_search_finds_the_best(engine, module, stem=(5, 6), branches=40):
    """Its branches have four tokens and many common starts, and some must be left unfinished."""
    endings = np.random.default_rng(0).integers(3, 9, (branches, 4))
    row = [path([*stem, *ending], len(stem)) for ending in endings]
    totals = [sum(eager_log_probs(module, p.tokens, p.start)) for p in row]
    [found] = search_rows(engine, [row], 1)
    assert found[np.argmax(totals)].log_probs.sum() == near(max(totals))
    assert None in found


@st.composite
def forests(draw, most=8):
    """Paths that branch off each other, with duplicates and paths that are prefixes of others."""
    token = st.sampled_from([1, 2, 3, 256, 257])
    sequences = [draw(st.lists(token, min_size=2, max_size=10))]
    for _ in range(draw(st.integers(0, most - 1))):
        stem = draw(st.sampled_from(sequences))
        stem = stem[: draw(st.integers(0, len(stem)))]
        sequences.append(stem + draw(st.lists(token, min_size=max(0, 2 - len(stem)), max_size=6)))
    start = st.just(draw(st.integers(1, 4))) | st.integers(1, 15)  # often the same, to make fans
    return [path(tokens, min(draw(start), len(tokens) - 1)) for tokens in sequences]


def branching_paths(length=40, seed=0):
    """Two roots, and forks near the start, the middle and the end."""
    tokens = np.random.default_rng(seed).integers(3, 300, (6, length))
    for row, shared in ((1, 3), (2, length // 2), (3, length - 4), (4, length - 1)):
        tokens[row, :shared] = tokens[0, :shared]
    return [path(row, length // 4) for row in tokens] + [path(tokens[0, : length // 2], 2)]


def overflowing_on(token, module=None):
    """A Llama whose first MLP passes float16's range on that token, and on no other."""
    module = module or tiny_module()
    body = module.base_model
    layer, table = body.layers[0], body.embed_tokens.weight.data
    # The token alone has something in channel 0, which one unit of the MLP squares.
    table[:, 0], layer.self_attn.o_proj.weight.data[0] = 0, 0
    table[token, 0] = 8
    for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
        projection.weight.data[0] = 0
        projection.weight.data[0, 0] = 128
    layer.mlp.down_proj.weight.data[:, 0] = 2**-12
    return module
