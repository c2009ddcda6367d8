"""What only a real GPU can show. `make gpu` runs this, with no network and no Ray."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from prefixscore import Scorer, run
from prefixscore._batch import parts
from prefixscore._engine import engine as engine_module
from prefixscore._engine.hf.precision import half_tolerance
from prefixscore._engine.trie.forest import scoring_forest
from tests.batch.jobs import save_rows
from tests.engine.strategies import (
    HYBRIDS,
    branching_paths,
    fans_of,
    hybrid,
    make_engine,
    overflowing_on,
    path,
    score_paths,
    search_rows,
)
from tests.engine.test_architectures import FAMILIES
from tests.support import eager_log_probs, near, tiny_module

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def family_module(family):
    _, kind, settings = FAMILIES[family]
    return tiny_module(kind, **settings | {"head_dim": 64} if family != "BLOOM" else settings)


def assert_only_rounding(engine, exact, paths):
    reference = np.array([sum(eager_log_probs(exact, p.tokens, p.start)) for p in paths])
    plain = make_engine(engine.backbone.model, share=False).score(fans_of(paths)).totals()
    tokens = np.array([len(p.tokens) - p.start for p in paths])
    for _ in ("cold", "from the cache"):
        errors = abs(engine.score(fans_of(paths)).totals() - reference)
        assert (errors <= half_tolerance(abs(plain - reference).max(), tokens)).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen3", "Gemma 2", "GPT-OSS", "BLOOM"])
def test_half_precision_stays_within_its_tolerance(family, dtype):
    engine = make_engine(family_module(family).to("cuda", dtype), budget=700, cache_bytes=1 << 24)
    assert engine.method.mode == "shared" and not engine.method.fallback, engine.method
    assert_only_rounding(engine, family_module(family), branching_paths(400))


@pytest.mark.parametrize(
    ("family", "dtype"), [("Gemma 2", torch.bfloat16), ("Qwen3-MoE", torch.float16)]
)
def test_compiled_layers_stay_within_that_tolerance(family, dtype):
    module = family_module(family).to("cuda", dtype)
    engine = make_engine(module, budget=700, cache_bytes=1 << 24, compile="on")
    assert engine.method.compiled and not engine.method.fallback, engine.method
    assert_only_rounding(engine, family_module(family), branching_paths(400))
    assert not engine.shared.compiled.misses


def test_compiled_layers_in_float32_match_eager_and_never_wait_for_the_gpu():
    exact, paths = family_module("Qwen3"), branching_paths(400)
    engine = make_engine(
        family_module("Qwen3").cuda(), budget=700, cache_bytes=1 << 24, compile="on"
    )
    assert engine.method.compiled and not engine.method.fallback, engine.method
    for p, scores in zip(paths, score_paths(engine, paths), strict=True):
        assert scores.log_probs == near(eager_log_probs(exact, p.tokens, p.start))
    row = [path([5, 6, *ending], 2) for ending in np.random.default_rng(0).integers(3, 9, (90, 4))]
    totals = [sum(eager_log_probs(exact, p.tokens, 2)) for p in row]
    assert search_rows(engine, [row], 1)[0][np.argmax(totals)].log_probs.sum() == near(max(totals))
    assert_never_waits(engine)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 2"])
def test_a_pass_never_waits_for_the_gpu(family):
    module = family_module(family).to("cuda", torch.bfloat16)
    assert_never_waits(make_engine(module, budget=700, cache_bytes=1 << 24))


@pytest.mark.parametrize(("dtype", "compile"), [(torch.bfloat16, "off"), (torch.float16, "on")])
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_runs_as_a_forest_and_never_waits_for_the_gpu(name, dtype, compile):
    module = hybrid(name).to("cuda", dtype)
    engine = make_engine(module, budget=700, cache_bytes=1 << 24, compile=compile)
    if "do not hand keyword arguments on" in engine.method.reason:
        pytest.skip("this release of transformers cannot run it as a forest")
    assert engine.method.kernel == "fused" and not engine.method.fallback, engine.method
    assert_only_rounding(engine, hybrid(name), branching_paths(400))
    assert_never_waits(engine)


def assert_never_waits(engine):
    with torch.inference_mode():
        run = engine.shared.start(scoring_forest(fans_of(branching_paths(400))))
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.compute(np.arange(len(run.forest)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert np.isfinite(run.values()()).all()


def test_the_likeliest_tokens_come_from_float32_logits():
    module, tokens = family_module("Llama"), list(range(3, 40))
    engine = make_engine(module.to("cuda", torch.bfloat16))
    before = engine.score(fans_of([path(tokens)])).log_probs
    module.lm_head.bias = torch.nn.Parameter(torch.full([320], 200.0).to(module.lm_head.weight))
    after = make_engine(module).score(fans_of([path(tokens)]), top=3).log_probs
    assert after == pytest.approx(before, abs=1e-3)


def test_a_row_that_overflows_float16_is_computed_in_float32():
    exact, paths = overflowing_on(319), [*branching_paths(200), path([5, 319, 7, 8])]
    engine = make_engine(overflowing_on(319).to("cuda", torch.float16))
    assert engine.method.kernel == "fused"
    for p, scores in zip(paths, score_paths(engine, paths), strict=True):
        assert scores.log_probs == pytest.approx(
            eager_log_probs(exact, p.tokens, p.start), abs=0.05
        )


def test_a_job_picks_float16_and_compiles_only_if_it_is_long(tiny_model, tmp_path, monkeypatch):
    rows = save_rows(tmp_path / "rows.parquet", 200)
    exact = run(rows, tmp_path / "exact", model=tiny_model, no_ray=True, device="cpu")
    short = run(rows, tmp_path / "short", model=tiny_model, no_ray=True)
    monkeypatch.setattr(parts, "TOKENS_THAT_REPAY_COMPILING", 100)
    long = run(rows, tmp_path / "long", model=tiny_model, no_ray=True)
    assert "too little work" in str(short) and "Compiled  yes" in str(long)
    assert exact.failed == short.failed == long.failed == 0

    def log_probs(name):
        scores = pq.read_table(tmp_path / name)["scores"].to_pylist()
        return [score["length_normalized_log_prob"] for row in scores for score in row]

    for name in ("short", "long"):
        assert json.loads((tmp_path / name / "_manifest.json").read_text())["dtype"] == "float16"
        assert log_probs(name) == pytest.approx(log_probs("exact"), abs=0.05)


def test_a_scorer_compiles_once_it_has_done_enough_work(tiny_model, monkeypatch):
    monkeypatch.setattr(engine_module, "TOKENS_THAT_REPAY_COMPILING", 100)
    scorer = Scorer(tiny_model, prefix_cache_mb=0)
    before = scorer.score(list(range(3, 200)), [[5, 6]])[0].log_prob
    assert not scorer.info.compiled
    after = scorer.score(list(range(3, 200)), [[5, 6]])[0].log_prob
    assert scorer.info.compiled and after == pytest.approx(before, abs=0.05)
