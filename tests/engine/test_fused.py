"""The fused kernel's results: on a GPU if there is one, and else under Triton's interpreter."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from prefixscore._engine.choose import ladder
from prefixscore._engine.kernels import fused
from prefixscore._engine.kernels.fused import FusedKernel
from prefixscore._engine.kernels.head import LinearHead
from prefixscore._engine.kernels.interface import LayerRule
from prefixscore._engine.kernels.tiled import TiledKernel
from prefixscore._engine.trie.forest import scoring_forest
from tests.engine.strategies import (
    assert_as_eager,
    assert_search_finds_the_best,
    branching_paths,
    fans_of,
    forests,
    hybrid,
    make_engine,
    path,
)
from tests.engine.test_architectures import FAMILIES
from tests.support import tiny_module

pytest.importorskip("triton")
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(autouse=True, scope="module")
def fused_first():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "_kernels", lambda *_: [(FusedKernel, None), (TiledKernel, None)])
        yield


@pytest.fixture(autouse=True, scope="module")
def no_idle_checks():
    """The interpreter tests each integer sum for overflow, and then ignores the answer."""
    from triton.runtime.interpreter import interpreter_builder as builder

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
        yield


def least_module():
    """The interpreter takes a while for each head, and for each tile of the vocabulary."""
    return tiny_module(num_attention_heads=1, num_key_value_heads=1, vocab_size=100)


# The fewest query heads, key heads and layers that show what is particular to each.
SHAPES = {
    "GPT-2": (1, 1, 2),  # a scale for each layer
    "Mistral": (4, 2, 1),  # groups of heads
    "Gemma 2": (1, 1, 2),
    "GPT-OSS": (2, 1, 2),  # a sink for each head
    "Granite": (1, 1, 1),
    "Llama 4": (1, 1, 2),
}


def family_module(family):
    (_, kind, options), (heads, key_heads, layers) = FAMILIES[family], SHAPES[family]
    shape = {"hidden_size": 8 * max(heads, 2), "num_hidden_layers": layers}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return tiny_module(kind, **shape | options)


@pytest.mark.parametrize("family", SHAPES)
def test_scores_match_eager_with_windows_chunks_caps_and_sinks(family):
    engine = make_engine(family_module(family).to(DEVICE), budget=80, cache_bytes=1 << 20)
    assert engine.method.kernel == "fused", engine.method
    assert engine.backbone._linear_head  # so the fused output head runs too
    paths, module = branching_paths(34), family_module(family)  # Llama 4 shares up to 35 tokens
    for _ in ("cold", "from the cache"):
        assert_as_eager(engine, module, paths)


def test_a_hybrids_attention_layers_are_fused_too():
    one_head = {"num_attention_heads": 1, "num_key_value_heads": 1}
    engine = make_engine(hybrid(**one_head).to(DEVICE), budget=40, cache_bytes=1 << 20)
    assert engine.method.kernel == "fused", engine.method
    assert_as_eager(engine, hybrid(**one_head), branching_paths(20))


def test_a_search_over_scattered_nodes_finds_the_best():
    engine = make_engine(least_module().to(DEVICE), budget=200)
    assert engine.method.kernel == "fused", engine.method
    assert_search_finds_the_best(engine, least_module(), branches=90)


def attention_both_ways(forest, queries, width, value_width, dtype, rule):
    keys, generator = np.arange(queries[-1] + 1), torch.Generator().manual_seed(0)
    shapes = (len(queries), 2, width), (len(keys), 1, width), (len(keys), 1, value_width)
    inputs = [torch.randn(shape, generator=generator).to(DEVICE, dtype) for shape in shapes]
    ours = FusedKernel(forest, queries, keys, DEVICE)(*inputs, rule)
    exact = TiledKernel(forest, queries, keys, DEVICE)(*(t.float() for t in inputs), rule)
    return ours.float(), exact


def windowed(size):
    return lambda batch, head, query, key: (key <= query) & (key > query - size)


@pytest.mark.parametrize(
    ("width", "value_width", "dtype"),
    [
        (64, 64, torch.float16),
        (80, 80, torch.float32),
        (128, 128, torch.float16),
        (192, 128, torch.float16),
        (256, 256, torch.float32),
        (512, 512, torch.float16),
    ],
)
def test_every_tiling_matches_the_portable_kernel(width, value_width, dtype):
    forest = scoring_forest(fans_of(branching_paths(90)))
    rule = LayerRule(windowed(70), width**-0.5, 3.0, torch.tensor([1.0, -2.0], device=DEVICE))
    queries = np.arange(150, len(forest))
    ours, exact = attention_both_ways(forest, queries, width, value_width, dtype, rule)
    torch.testing.assert_close(ours, exact, rtol=0, atol=1e-5 if dtype == torch.float32 else 3e-3)


@settings(max_examples=15)
@given(forests())
def test_any_forest_matches_the_portable_kernel(paths):
    forest, rule = scoring_forest(fans_of(paths)), LayerRule(windowed(4), 0.25, None, None)
    queries = np.arange(len(forest))[::2]
    torch.testing.assert_close(*attention_both_ways(forest, queries, 16, 16, torch.float32, rule))


def planned_blocks(forest, queries, keys, predicate):
    """For each block of queries, the blocks of keys that it visits: unmasked, and in all."""
    visits = FusedKernel(forest, queries, keys, DEVICE)._plan.under(predicate)
    plans = list(zip(visits.blocks.tolist(), visits.edges.tolist(), strict=True))
    return [[sorted(blocks[: edges[kind]]) for blocks, edges in plans] for kind in (1, 2)]


@pytest.mark.parametrize("seed", range(4))
def test_the_block_plan_is_exactly_the_blocks_of_the_dense_mask(seed):
    forest = scoring_forest(fans_of(branching_paths(300, seed)))
    queries = np.arange(192 * seed, 192 * seed + 3 * fused.QUERY_BLOCK)
    keys = np.arange(queries[-1] + 1)
    dense = (keys <= queries[:, None]) & (queries[:, None] < forest.end[keys])
    blocks = dense.reshape(3, fused.QUERY_BLOCK, -1, fused.KEY_BLOCK)
    whole, seen = planned_blocks(forest, queries, keys, windowed(1000))
    assert whole == [np.flatnonzero(row).tolist() for row in blocks.all((1, 3))]
    assert seen == [np.flatnonzero(row).tolist() for row in blocks.any((1, 3))]


def test_blocks_outside_a_window_are_skipped():
    forest, nodes = scoring_forest(fans_of([path([1] * 16385)])), np.arange(16384)
    assert sum(map(len, planned_blocks(forest, nodes, nodes, windowed(16384))[1])) == 16512
    assert sum(map(len, planned_blocks(forest, nodes, nodes, windowed(1024))[1])) == 2232


@pytest.mark.parametrize("window", [200, 330, 1000])
def test_skipped_whole_and_masked_blocks_add_up(window):
    forest = scoring_forest(fans_of(branching_paths(520)[:1] + branching_paths(520)[3:5]))
    rule, queries = LayerRule(windowed(window), 0.25, None, None), np.arange(384, len(forest))
    torch.testing.assert_close(*attention_both_ways(forest, queries, 16, 16, torch.float32, rule))


def test_a_slightly_wrong_kernel_is_caught_in_half_precision():
    module, attend, read = least_module().to(DEVICE).half(), FusedKernel.__call__, fused._read
    assert make_engine(module).method.kernel == "fused"
    faults = {
        "attention": mock.patch.object(FusedKernel, "__call__", lambda *x: attend(*x) * 1.005),
        "output head": mock.patch.object(fused, "_read", lambda *x: read(*x) * 1.002),
    }
    for part, fault in faults.items():
        with fault:
            method = make_engine(module).method
        assert method.kernel == "tiled" and f"its {part} differs from the tiled" in method.fallback


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("biased", "scale", "cap"), [(False, 1.0, None), (True, 0.5, 8.0)])
def test_the_output_head_reads_float32_logits(dtype, biased, scale, cap, monkeypatch):
    monkeypatch.setattr(fused, "_HEAD_ROWS", 150)
    torch.manual_seed(0)
    # Sums of sixteenths are exact in any order, so a tie is a tie on every machine.
    states, weight = (torch.randn(n, 72).mul(16).round().to(DEVICE, dtype) / 16 for n in (290, 300))
    bias = torch.randn(300).to(DEVICE, dtype) * biased
    weight[200], bias[200] = weight[7], bias[7]  # of tied tokens, only the first is greedy
    states[0] = weight[7] / 4
    logits = (states.double() @ weight.double().T + bias) * scale
    logits = (torch.tanh(logits / cap) * cap if cap else logits).cpu()
    logits[:, 200] = logits[:, 7]
    rows = np.repeat(np.arange(290), 3)
    targets = np.stack([logits.argmax(1), np.full(290, 200), np.full(290, 299)], 1).ravel()

    head = LinearHead(weight, bias if biased else None, scale, cap)
    log_probs, greedy = FusedKernel.read(head, states, rows, targets).cpu().T
    assert log_probs.numpy() == pytest.approx(logits.log_softmax(1)[rows, targets], abs=1e-4)
    assert greedy.tolist() == (logits.argmax(1).numpy()[rows] == targets).tolist()
    assert targets[0] == 7


def test_a_mask_that_is_no_window_gets_the_tiled_kernel_and_a_warning(monkeypatch, caplog):
    from transformers import masking_utils

    def first_and_recent(batch, head, query, key):  # the probe's own paths are too short to tell
        return (key <= query) & ((key > query - 1000) | (key == 0))

    monkeypatch.setattr(masking_utils, "causal_mask_function", first_and_recent)
    method = make_engine(tiny_module().to(DEVICE)).method
    assert method.kernel == "tiled" and "not one window of keys" in method.fallback
    assert [record.levelname for record in caplog.records] == ["WARNING"]


def test_a_fallback_is_named_with_its_cause_wherever_the_kernel_is(
    monkeypatch, cli, tiny_model, tmp_path
):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler.")

    monkeypatch.setattr(fused, "_launch", no_compiler)
    (tmp_path / "in.jsonl").write_text('{"prompt": "a", "candidates": ["b"]}')
    for command in (["verify"], ["score", tmp_path / "in.jsonl", tmp_path / "out", "--no-ray"]):
        run = cli(*command, "--model", tiny_model, "--dtype", "float32")
        lines = [" ".join(line.split()) for line in run.out.splitlines()]
        warning = lines[lines.index("Kernel tiled") + 2]
        assert warning.startswith("Warning the fused kernel") and "C compiler" in warning
