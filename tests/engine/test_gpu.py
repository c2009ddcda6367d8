"""The fused kernel. Its masks and plans are tested on any machine; the rest needs a GPU."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from prefixscore._engine import engine as engine_module
from prefixscore._engine import fused
from prefixscore._engine.forest import build_forest
from prefixscore._engine.probe import half_tolerance
from prefixscore._engine.shared import ScoringRun
from prefixscore._engine.tiled import TiledKernel
from tests.engine.strategies import branching_paths, make_engine
from tests.engine.test_architectures import FAMILIES
from tests.support import eager_log_probs, near, tiny_module

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def traced(monkeypatch):
    """Use the fused kernel on the CPU, traced but with no code generated. Counts the traces."""
    torch._dynamo.reset()
    torch.set_num_threads(1)  # as when the engine loads, since a new count means a new trace
    counter = CompileCounter()
    attend = torch.compile(fused._attend, backend=counter, fullgraph=True)
    monkeypatch.setattr(fused, "_compiled", lambda: attend)
    ways = [(fused.FusedKernel, None), (TiledKernel, None)]
    monkeypatch.setattr(engine_module, "_ways_to_share", lambda _: ways)
    return counter


def family_module(family):
    _, kind, settings = FAMILIES[family]
    return tiny_module(kind, **settings | {"head_dim": 16})


@pytest.mark.parametrize("seed", range(4))
def test_the_block_plan_is_exactly_the_blocks_of_the_dense_mask(seed):
    forest = build_forest([p.tokens for p in branching_paths(300, seed)], [0] * 7)
    queries = np.arange(200 * seed, 200 * seed + 3 * fused.BLOCK)
    keys = np.arange(queries[-1] + 1)
    dense = (keys <= queries[:, None]) & (queries[:, None] < forest.end[keys])
    dense = np.pad(dense, ((0, 0), (0, -len(keys) % fused.BLOCK)))
    blocks = dense.reshape(3, fused.BLOCK, -1, fused.BLOCK).any((1, 3))
    assert np.array_equal(fused.visible_blocks(forest, queries, keys), blocks)
    assert not blocks.all()


@pytest.mark.parametrize("family", ["Llama", "Gemma 2"])
def test_the_mask_is_right_and_new_shapes_need_no_new_trace(family, traced):
    module = family_module(family)
    engine = make_engine(module, budget=400)
    assert engine.shared.kernel is fused.FusedKernel
    traces = traced.frame_count
    for paths in (branching_paths(20), branching_paths(200)):
        for p, scores in zip(paths, engine.log_probs(paths), strict=True):
            assert scores.log_probs == near(eager_log_probs(module, p.tokens, p.start))
    assert traced.frame_count == traces


def test_a_model_that_the_fused_kernel_cannot_run_gets_the_tiled_one(traced):
    assert make_engine(family_module("GPT-OSS")).shared.kernel is TiledKernel


@needs_gpu
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen3", "Gemma 2"])
def test_bfloat16_on_a_gpu_stays_within_its_tolerance(family):
    torch._dynamo.reset()
    exact, half = family_module(family), family_module(family).to("cuda", torch.bfloat16)
    engine, paths = make_engine(half, budget=700), branching_paths(400)
    assert engine.shared.kernel is fused.FusedKernel
    reference = np.array([sum(eager_log_probs(exact, p.tokens, p.start)) for p in paths])
    shared, plain = (
        np.array([scores.log_probs.sum() for scores in e.log_probs(paths)])
        for e in (engine, make_engine(half, share=False))
    )
    tokens = np.array([len(p.tokens) - p.start for p in paths])
    assert (abs(shared - reference) <= half_tolerance(abs(plain - reference).max(), tokens)).all()


@needs_gpu
def test_a_pass_neither_waits_for_the_gpu_nor_compiles():
    torch._dynamo.reset()
    engine = make_engine(family_module("Qwen3").to("cuda", torch.bfloat16), budget=700)
    with torch.inference_mode(), torch.compiler.set_stance("fail_on_recompile"):
        run = ScoringRun(engine.shared, branching_paths(400))
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.compute(np.arange(len(run.forest)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert np.isfinite(run.log_probs()).all()
