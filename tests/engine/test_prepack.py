import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from prefixscore import Scorer
from prefixscore._engine.cpu.prepack import prepack
from prefixscore._engine.kernels import products
from prefixscore._engine.kernels.products import is_fast
from tests.engine.strategies import assert_as_eager, branching_paths, make_engine, score_paths
from tests.support import TEXT, eager_log_probs, save_model, tiny_module

pytestmark = pytest.mark.skipif(not is_fast(torch.float32), reason="needs an x86 CPU")


@pytest.fixture
def bfloat16_products(monkeypatch):
    """With AVX-512 alone, oneDNN emulates the instructions."""
    if not (products._HAS_AVX512 and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        pytest.skip("needs AVX-512")
    monkeypatch.setattr("prefixscore._engine.cpu.prepack.is_fast", lambda dtype: True)


@pytest.fixture(params=[False, True], ids=["avx2", "avx512"])
def either_layout(request, monkeypatch):
    monkeypatch.setattr(products, "_HAS_AVX512", request.param)


def fused(module):
    return ["forward" in vars(layer.mlp) for layer in module.model.layers]


@pytest.mark.parametrize("rows", [0, 1, 32, 33, 200])
def test_a_product_is_right_on_any_number_of_rows(rows, either_layout):
    torch.manual_seed(0)
    states, weight, bias = torch.randn(1, rows, 24), torch.randn(40, 24), torch.randn(40)
    expected = states @ weight.T + bias
    for laid_out in (weight, products.reordered(weight)):
        assert_close(products.product(states, laid_out, bias), expected)
        assert_close(products.product(states, laid_out, bias, silu=True), F.silu(expected))


@pytest.mark.parametrize(("activation", "fuses"), [("silu", True), ("gelu", False)])
def test_packed_weights_are_the_only_copy_and_give_eager_results(activation, fuses, either_layout):
    module, eager = (tiny_module(mlp_bias=True, hidden_act=activation) for _ in range(2))
    prepack(module)
    assert sum(w.is_mkldnn or not w.is_contiguous() for w in module.parameters()) == 2 * 7
    assert module.num_parameters() == eager.num_parameters() and fused(module) == [fuses] * 2
    engine = make_engine(module, lanes=2)
    assert engine.shared.lanes
    assert_as_eager(engine, eager, branching_paths())


def test_a_clamp_that_only_large_states_reach_is_kept():
    module = tiny_module()
    module.model.layers[1].mlp.up_proj.register_forward_hook(lambda *call: call[2].clamp(max=50))
    prepack(module)
    assert fused(module) == [True, False]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_reads_its_own_weights_keeps_them(dtype, either_layout):
    module = tiny_module().to(dtype)
    layer, before = module.model.layers[0].mlp.up_proj, eager_log_probs(module, range(3, 9), 1)
    layer.register_forward_hook(lambda own, _, output: output + 0 * own.weight.view(-1)[0])
    prepack(module)
    assert type(layer) is torch.nn.Linear and {p.dtype for p in module.parameters()} == {dtype}
    assert eager_log_probs(module, range(3, 9), 1) == before


def test_a_float32_stream_is_closer_to_float32_than_bfloat16_throughout(bfloat16_products):
    exact, packed, plain = (tiny_module(num_hidden_layers=6).bfloat16() for _ in range(3))
    prepack(packed)
    assert {p.dtype for p in packed.parameters() if p.dim() > 1} == {torch.bfloat16}
    errors = []
    for module in (packed, plain):
        engine, paths = make_engine(module, lanes=2), branching_paths(200)
        found = np.concatenate([scores.log_probs for scores in score_paths(engine, paths)])
        expected = [eager_log_probs(exact.float(), p.tokens, p.start) for p in paths]
        errors.append(np.abs(found - np.concatenate(expected)).mean())
        assert engine.method.mode == "shared"
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.usefixtures("bfloat16_products")
@pytest.mark.parametrize(
    ("kind", "settings", "rung", "packed"),
    [
        ("gemma2", {"head_dim": 8}, "forest", True),
        ("gpt_neox", {}, "forest", True),
        ("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 8}, "forest", False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "forest", True),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}, "forest", True),
    ],
)
def test_bfloat16_keeps_each_family_on_its_rung(kind, settings, rung, packed, tmp_path):
    folder = save_model(tmp_path, tiny_module(kind, initializer_range=0.05, **settings))
    half, exact = Scorer(folder, dtype="bfloat16"), Scorer(folder)
    weights = half._model.engine.backbone.model.parameters()
    assert half.mode_reason.startswith(rung) and any(p.is_mkldnn for p in weights) == packed
    found, expected = (
        [s.log_prob for s in one.score(TEXT, [" a", " no way"])] for one in (half, exact)
    )
    assert found == pytest.approx(expected, abs=0.1) and 0 < half._model.drift.token < 0.1
