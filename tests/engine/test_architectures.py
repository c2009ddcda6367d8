"""Shared and right, or unshared and right, on every family that the docs list."""

import re

import pytest
import torch

from prefixscore._engine import tiled
from prefixscore._errors import UsageError
from tests.engine.strategies import branching_paths, make_engine, path, score_paths
from tests.support import ROOT, eager_log_probs, near, tiny_module

WINDOW = {"sliding_window": 20}  # longer than the probe's paths, shorter than the test's
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 8}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
UNGROUPED = {"num_key_value_heads": None}
LONGROPE = {
    "original_max_position_embeddings": 24,
    "rope_parameters": {
        "rope_type": "longrope",
        "rope_theta": 10000.0,
        "short_factor": [1.0] * 4,
        "long_factor": [4.0] * 4,
    },
}
DYNAMIC = {
    "max_position_embeddings": 24,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 10000.0, "factor": 4.0},
}
LLAMA4 = LOCAL_EXPERTS | {
    "head_dim": 8,
    "intermediate_size_mlp": 48,
    "attention_chunk_size": 20,
    "no_rope_layers": [1, 0],
}
SHARED, PLAIN, SHORT = "shared", "plain", "shared up to a length"

FAMILIES = {
    "Llama": (SHARED, "llama", {}),
    "Mistral": (SHARED, "mistral", WINDOW),
    "Mixtral": (SHARED, "mixtral", WINDOW | LOCAL_EXPERTS),
    "Qwen2": (SHARED, "qwen2", MIXED | {"use_sliding_window": True}),
    "Qwen2-MoE": (
        SHARED,
        "qwen2_moe",
        MIXED | EXPERTS | {"use_sliding_window": True, "num_experts": 4},
    ),
    "Qwen3": (SHARED, "qwen3", {"head_dim": 16}),
    "Qwen3-MoE": (SHARED, "qwen3_moe", EXPERTS | {"num_experts": 4}),
    "Gemma 2": (
        SHARED,
        "gemma2",
        MIXED | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    ),
    "Gemma 3": (SHARED, "gemma3_text", MIXED),
    "GPT-OSS": (SHARED, "gpt_oss", MIXED | LOCAL_EXPERTS | {"max_position_embeddings": None}),
    "Phi-3": (SHARED, "phi3", WINDOW),
    "PhiMoE": (SHARED, "phimoe", WINDOW | LOCAL_EXPERTS),
    "GPT-2": (SHARED, "gpt2", UNGROUPED | {"scale_attn_by_inverse_layer_idx": True}),
    "GPT-NeoX": (SHARED, "gpt_neox", UNGROUPED),
    "OPT": (SHARED, "opt", UNGROUPED | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2}),
    "OLMo 2": (SHARED, "olmo2", {}),
    "OLMoE": (SHARED, "olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "SmolLM3": (SHARED, "smollm3", {"no_rope_layers": [1, 0]}),
    "Granite": (SHARED, "granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}),
    "Cohere 2": (SHARED, "cohere2", MIXED | {"logit_scale": 0.5}),
    "Llama 4": (SHORT, "llama4_text", LLAMA4 | {"floor_scale": 36, "attn_scale": 2.0}),
    "Phi-3 with longrope": (SHORT, "phi3", LONGROPE),
    "Llama with dynamic RoPE": (SHORT, "llama", DYNAMIC),
    "BLOOM": (PLAIN, "bloom", UNGROUPED),
    "MPT": (PLAIN, "mpt", UNGROUPED),
    "Falcon with ALiBi": (PLAIN, "falcon", UNGROUPED | {"alibi": True}),
    "GPT-Neo": (
        PLAIN,
        "gpt_neo",
        {"attention_types": [[["global", "local"], 1]], "window_size": 20},
    ),
    "LFM2": (PLAIN, "lfm2", {"layer_types": ["conv", "full_attention"]}),
    "Mamba": (PLAIN, "mamba", {"state_size": 4}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_eager(family):
    mode, kind, settings = FAMILIES[family]
    engine = make_engine(tiny_module(kind, **settings), budget=50, cache_bytes=1 << 20, lanes=2)
    found = SHORT if "run alone" in engine.method.reason else engine.method.mode
    assert found == mode, engine.method.reason
    assert mode == PLAIN or engine.shared.lanes

    # Long paths come first, and some lengths lie around each threshold.
    paths = branching_paths(40) + branching_paths(30, seed=1)
    paths += [path(paths[0].tokens[:length], 5) for length in (36, 35, 25, 24, 23)]
    expected = []
    for p in paths:
        if p is paths[0] or settings is DYNAMIC:  # dynamic RoPE remembers earlier calls
            module = tiny_module(kind, **settings)
        expected.append(eager_log_probs(module, p.tokens, p.start))
    for threads in (1, 2):
        torch.set_num_threads(threads)
        for _ in ("cold", "from the cache"):
            for scores, values in zip(score_paths(engine, paths), expected, strict=True):
                assert scores.log_probs == near(values)
        if engine.shared:
            engine.shared.cache.clear()
    assert (engine.stats.computed_tokens < engine.stats.path_tokens) == (mode != PLAIN)


def test_the_docs_list_these_families():
    rows = re.findall(
        r"^\| (shared[^|]*|plain) \| ([^|]+) \|", (ROOT / "docs/models.md").read_text(), re.M
    )
    listed = {name: mode for mode, names in rows for name in names.split(", ")}
    assert listed == {name: mode for name, (mode, _, _) in FAMILIES.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_catches_broken_attention(dtype, monkeypatch, caplog):
    module = tiny_module().to(dtype)
    assert make_engine(module).method.mode == "shared"

    sound = tiled._Tile._bias
    monkeypatch.setattr(tiled._Tile, "_bias", lambda *args: torch.zeros_like(sound(*args)))
    engine = make_engine(module)
    assert (engine.method.mode, len(caplog.records)) == ("plain", 1)
    assert "differs from separate forwards" in engine.method.reason
    [scores] = score_paths(engine, [path([3, 4, 5, 6])])
    with engine.backbone.float32_logits():
        assert scores.log_probs == near(eager_log_probs(module, [3, 4, 5, 6], 1))


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UsageError, match="BertLMHeadModel is not a causal language model"):
        make_engine(tiny_module("bert"))
