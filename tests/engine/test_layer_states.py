"""The states of inner layers, in every mode, against the model's own `output_hidden_states`."""

import pytest
import torch

from tests.engine.strategies import branching_paths, fans_of, make_engine
from tests.support import tiny_module

PATHS = branching_paths(16)
HYBRID = {"kind": "lfm2", "layer_types": ["conv", "full_attention", "conv"]}
FORKED = {"kind": "bloom", "num_key_value_heads": None}


def assert_layer_states(engine, module):
    """For a model of three layers."""
    expected = []
    for p in PATHS:
        ids = torch.tensor([p.tokens.tolist()])
        states = module.base_model(ids, output_hidden_states=True).hidden_states
        expected.append(torch.stack([states[n][0, p.start :] for n in (1, 2, 3)], 1))
    found = engine.layer_states(fans_of(PATHS), (0, 0.5))
    torch.testing.assert_close(found, torch.cat(expected).detach(), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("settings", "options", "mode"),
    [
        ({}, {"budget": 7, "cache_bytes": 1 << 20}, "forest"),
        ({}, {"budget": 20, "lanes": 2}, "forest"),
        (HYBRID, {"budget": 7, "cache_bytes": 1 << 20}, "forest"),
        (FORKED, {"budget": 7, "cache_bytes": 1 << 20}, "forked"),
        ({}, {"share": False}, "padded"),
        ({}, {"share": False, "budget": 1}, "one path"),
    ],
)
def test_every_mode_gives_them_and_scores_as_before(settings, options, mode):
    module = tiny_module(num_hidden_layers=3, **settings)
    engine = make_engine(module, **options)
    assert engine.method.reason.startswith(mode)
    torch.set_num_threads(options.get("lanes", 1))
    before = engine.score(fans_of(PATHS)).log_probs  # which also fills the cache
    assert_layer_states(engine, module)
    assert engine.score(fans_of(PATHS)).log_probs == pytest.approx(before, abs=1e-3)


def test_the_final_state_stands_in_for_a_layer_of_another_width():
    module = tiny_module("opt", num_key_value_heads=None, ffn_dim=48, word_embed_proj_dim=16)
    states = make_engine(module).layer_states(fans_of(PATHS), (0,))
    assert states.shape[1:] == (2, 16) and torch.equal(states[:, 0], states[:, 1])
