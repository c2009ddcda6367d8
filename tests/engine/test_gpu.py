"""What only a real GPU can show. `make gpu` runs this, with no network and no Ray."""

import numpy as np
import pytest
import torch

from prefixscore._engine.forest import scoring_forest
from prefixscore._engine.precision import half_tolerance
from tests.engine.strategies import branching_paths, fans_of, make_engine
from tests.engine.test_architectures import FAMILIES
from tests.support import eager_log_probs, tiny_module

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def family_module(family):
    _, kind, settings = FAMILIES[family]
    return tiny_module(kind, **settings | {"head_dim": 64})


@pytest.mark.parametrize("family", ["Llama", "Mistral", "Qwen3", "Gemma 2", "GPT-OSS"])
def test_bfloat16_stays_within_its_tolerance(family):
    exact, half = family_module(family), family_module(family).to("cuda", torch.bfloat16)
    engine, paths = make_engine(half, budget=700, cache_bytes=None), branching_paths(400)
    assert engine.method.kernel == "fused", engine.method
    reference = np.array([sum(eager_log_probs(exact, p.tokens, p.start)) for p in paths])
    shared, plain = (
        e.score(fans_of(paths)).totals() for e in (engine, make_engine(half, share=False))
    )
    tokens = np.array([len(p.tokens) - p.start for p in paths])
    assert (abs(shared - reference) <= half_tolerance(abs(plain - reference).max(), tokens)).all()


def test_a_pass_never_waits_for_the_gpu():
    module = family_module("Qwen3").to("cuda", torch.bfloat16)
    engine = make_engine(module, budget=700, cache_bytes=1 << 24)
    with torch.inference_mode():
        run = engine.shared.start(scoring_forest(fans_of(branching_paths(400))))
        torch.cuda.set_sync_debug_mode("error")
        try:
            run.compute(np.arange(len(run.forest)))
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert np.isfinite(run.values()()).all()
