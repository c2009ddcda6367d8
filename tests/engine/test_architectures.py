"""Shared and right, or unshared and right, on every family that the docs list."""

import re

import pytest
import torch

from benchmarks.architectures import outcome_of
from prefixscore._engine.kernels import tiled
from prefixscore._errors import UsageError
from tests.engine.strategies import assert_as_eager, branching_paths, make_engine, path, score_paths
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
FOREST, SHORT, FORKED, PLAIN = "forest", "forest up to a length", "forked", "padded batches"

FAMILIES = {
    "Llama": (FOREST, "llama", {}),
    "Mistral": (FOREST, "mistral", WINDOW),
    "Mixtral": (FOREST, "mixtral", WINDOW | LOCAL_EXPERTS),
    "Qwen2": (FOREST, "qwen2", MIXED | {"use_sliding_window": True}),
    "Qwen2-MoE": (
        FOREST,
        "qwen2_moe",
        MIXED | EXPERTS | {"use_sliding_window": True, "num_experts": 4},
    ),
    "Qwen3": (FOREST, "qwen3", {"head_dim": 16}),
    "Qwen3-MoE": (FOREST, "qwen3_moe", EXPERTS | {"num_experts": 4}),
    "Gemma 2": (
        FOREST,
        "gemma2",
        MIXED | {"attn_logit_softcapping": 0.2, "final_logit_softcapping": 2.0},
    ),
    "Gemma 3": (FOREST, "gemma3_text", MIXED),
    "GPT-OSS": (FOREST, "gpt_oss", MIXED | LOCAL_EXPERTS | {"max_position_embeddings": None}),
    "Phi-3": (FOREST, "phi3", WINDOW),
    "PhiMoE": (FOREST, "phimoe", WINDOW | LOCAL_EXPERTS),
    "GPT-2": (FOREST, "gpt2", UNGROUPED | {"scale_attn_by_inverse_layer_idx": True}),
    "GPT-NeoX": (FOREST, "gpt_neox", UNGROUPED),
    "OPT": (FOREST, "opt", UNGROUPED | {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2}),
    "OLMo 2": (FOREST, "olmo2", {}),
    "OLMoE": (FOREST, "olmoe", {"num_experts": 4, "num_experts_per_tok": 2}),
    "SmolLM3": (FOREST, "smollm3", {"no_rope_layers": [1, 0]}),
    "Granite": (FOREST, "granite", {"logits_scaling": 4.0, "attention_multiplier": 0.7}),
    "Cohere 2": (FOREST, "cohere2", MIXED | {"logit_scale": 0.5}),
    "Llama 4": (SHORT, "llama4_text", LLAMA4 | {"floor_scale": 36, "attn_scale": 2.0}),
    "Phi-3 with longrope": (SHORT, "phi3", LONGROPE),
    "Llama with dynamic RoPE": (SHORT, "llama", DYNAMIC),
    "BLOOM": (FORKED, "bloom", UNGROUPED),
    "MPT": (FORKED, "mpt", UNGROUPED),
    "Falcon with ALiBi": (FORKED, "falcon", UNGROUPED | {"alibi": True}),
    "GPT-Neo": (
        FORKED,
        "gpt_neo",
        {"attention_types": [[["global", "local"], 1]], "window_size": 20},
    ),
    "Mamba": (PLAIN, "mamba", {"state_size": 4}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_eager(family):
    mode, kind, settings = FAMILIES[family]
    engine = make_engine(tiny_module(kind, **settings), budget=50, cache_bytes=1 << 20, lanes=2)
    found = SHORT if "run alone" in engine.method.reason else engine.method.reason.split(",")[0]
    assert found == mode, engine.method.reason
    assert mode in (FORKED, PLAIN) or engine.shared.lanes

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
            engine.shared.forget()
    assert (engine.stats.computed_tokens < engine.stats.path_tokens) == (mode != PLAIN)


# These are built whole, with any vision tower, and are saved and loaded as a user's would be.
CHECKPOINTS = {
    "Gemma 3 with vision": (FOREST, "gemma3"),
    "Gemma 3n": (FOREST, "gemma3n"),
    "Gemma 4": (FOREST, "gemma4"),
    "Mistral 3": (FOREST, "mistral3"),
    "Qwen2.5-VL": (FOREST, "qwen2_5_vl"),
    "Qwen3-VL": (FOREST, "qwen3_vl"),
    "Llama 4 with vision": (FOREST, "llama4"),
    "Qwen3.5": (FOREST, "qwen3_5"),
    "Qwen3.5-MoE": (FOREST, "qwen3_5_moe"),
    "Qwen3-Next": (FOREST, "qwen3_next"),
    "Qwen4": (FOREST, "qwen4"),
    "LFM2": (FOREST, "lfm2"),
    "LFM2-MoE": (FOREST, "lfm2_moe"),
    "Nemotron-H": (FOREST, "nemotron_h"),
    "Granite 4": (FOREST, "granitemoehybrid"),
    "Falcon-H1": (FOREST, "falcon_h1"),
    "OLMo Hybrid": (FOREST, "olmo_hybrid"),
    "Mamba 2": (FOREST, "mamba2"),
    "Bamba": (FOREST, "bamba"),
    "Kimi Linear": (FORKED, "kimi_linear"),
    "GPT-J": (FOREST, "gptj"),
    "Falcon": (FORKED, "falcon"),
    "StableLM": (FORKED, "stablelm"),
    "Jamba": (PLAIN, "jamba"),
    "MiniMax": (PLAIN, "minimax"),
    "RWKV": (PLAIN, "rwkv"),
    "ProphetNet": ("one path at a time", "prophetnet"),
}


@pytest.mark.parametrize("family", CHECKPOINTS)
def test_checkpoints_match_eager(family):
    rung, kind = CHECKPOINTS[family]
    found, reason = outcome_of(kind)
    assert found == rung and "does not use" not in reason, reason


def test_the_docs_list_these_families():
    families = FAMILIES | CHECKPOINTS
    rungs = "|".join({rung for rung, *_ in families.values()})
    manual = (ROOT / "docs/models.md").read_text().partition("## Tested families")[2]
    rows = re.findall(rf"^\| ({rungs}) \| ([A-Z][^|]+) \|", manual, re.M)
    listed = {name: rung for rung, names in rows for name in names.split(", ")}
    assert listed == {name: rung for name, (rung, *_) in families.items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_probe_catches_broken_attention(dtype, monkeypatch):
    module = tiny_module().to(dtype)
    assert make_engine(module).method.reason.startswith(FOREST)

    sound = tiled._Tile._bias
    monkeypatch.setattr(tiled._Tile, "_bias", lambda *args: torch.zeros_like(sound(*args)))
    engine = make_engine(module)
    assert engine.method.reason.startswith("forked, since a test forest differs")
    [scores] = score_paths(engine, [path([3, 4, 5, 6])])
    with engine.backbone.float32_logits():
        assert scores.log_probs == near(eager_log_probs(module, [3, 4, 5, 6], 1))


def test_a_dropped_state_is_caught_even_in_half_precision(caplog):
    engine = make_engine(tiny_module("mamba", state_size=4).bfloat16())
    assert (engine.method.mode, len(caplog.records)) == ("plain", 1)
    assert engine.method.reason.endswith("its cache does not carry its whole state")


def test_a_model_that_runs_its_last_layer_twice_skips_nothing():
    module = tiny_module(num_hidden_layers=3)
    module.model.layers[1] = module.model.layers[2]
    engine = make_engine(module)
    assert engine.method.reason.startswith(FOREST) and not engine.shared.skips_unread
    assert_as_eager(engine, module, branching_paths())


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UsageError, match="BertLMHeadModel is not a causal language model"):
        make_engine(tiny_module("bert"))
