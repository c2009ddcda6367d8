import pytest
import torch

from prefixscore._engine import products
from tests.engine.strategies import branching_paths, make_engine, score_paths
from tests.support import eager_log_probs, near, tiny_module

pytestmark = pytest.mark.skipif(not products._has_onednn(), reason="needs an x86 CPU")


def test_packed_weights_are_the_only_copy_and_give_eager_results():
    module, eager, paths = (
        tiny_module(attention_bias=True),
        tiny_module(attention_bias=True),
        branching_paths(),
    )
    products.pack_weights(module, module.model)
    assert sum(weight.is_mkldnn for weight in module.parameters()) == 2 * 7
    assert module.num_parameters() == eager.num_parameters()
    for p, scores in zip(paths, score_paths(make_engine(module, lanes=2), paths), strict=True):
        assert scores.log_probs == near(eager_log_probs(eager, p.tokens, p.start))


def test_a_model_that_reads_its_own_weights_keeps_them():
    module = tiny_module()
    layer = module.model.layers[0].mlp.up_proj
    before = layer.weight.clone()
    layer.register_forward_hook(lambda own, _, output: output + own.weight[0, 0])
    products.pack_weights(module, module.model)
    assert type(layer) is torch.nn.Linear and torch.equal(layer.weight, before)
