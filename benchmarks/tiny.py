"""A tiny random model of any architecture in transformers, made by shrinking its default config."""

import re
from copy import deepcopy
from itertools import count
from unittest import mock

import tokenizers
import torch
from transformers import (
    CONFIG_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)
from transformers.models.auto import modeling_auto

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
IMAGE_TEXT = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY, FIRST_SPECIAL_ID, LAYERS = 320, 290, 4
WINDOW = 24  # longer than the probe's paths, and shorter than those that the model is given
_MOST_WEIGHTS = 160_000_000

# The first pattern that matches a setting's whole name gives its number.
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|vocab_offset": VOCABULARY,
    r"(.*_)?(hidden|decoder|encoder)_layers|n(um)?_(layers?|blocks)|layers|depth": LAYERS,
    r"num_layers_per_stack|n_(input|recurrent|output)_layers|num_kv_shared_layers": 2,
    r"(.*_)?(key_value|kv)_heads|num_query_groups|linear_num_key_heads|kv_n_heads": 2,
    r"mamba_n(um)?_heads|n_mamba_heads": 8,
    r"(.*_)?heads?": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_?(dim|size)|dim_head|d_head|.*_d_head|d_kv|kv_channels": 16,
    r".*(state_size|d_state|lora_rank|lowrank|_rank|dt_rank)|hidden_size_per_layer_input": 16,
    r".*(intermediate|ffn|ff|inner|mlp|feed_forward).*_(size|dim)(_mlp)?|d_?ff|dim_ff|d_inner": 96,
    r"mamba_d_ssm|attention_hidden_size": 128,
    r"(.*_)?hidden_size(_global)?|d_model|n_embd|(.*_)?emb(ed|edding)?_(proj_)?(dim|size)": 64,
    r"lru_width|projection_dim|dim_model_base|codebook_dim|adapter_(in|out)(_dim|put_size)": 64,
    r"(n|num|moe_num)_(routed_|local_)?experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n(um)?_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"(sliding|attention)_window(_size)?|window_size|attention_chunk_size|local_attention": WINDOW,
    r"(mamba_)?chunk_size": 32,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 500,
    r"split_ngram_parts": 2,
}
_DERIVED = {"per_layer_config", "qk_head_dim", "kv_sharing_modes", "_name_or_path"}
_LAYER_LISTS = ("layer_types", "layers_block_type", "attention_layers")
_REQUIRED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")


def _rotary(*sections: int) -> dict:
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope}


_MAMBA = {"mamba_d_head": 16}
_INDEXER = {f"indexer_{key}": 4 for key in ("n_heads", "compress_ratio")} | {
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 2048,
}
_IMAGE_TOKENS = {"vocabulary_map": {"<image>": 318, "<|extra_200|>": 319}}
# What shrinking leaves wrong, and what a default config leaves out.
_OWN_SETTINGS: dict[str, dict] = {
    "bamba": _MAMBA | {"attn_layer_indices": [1, 3]},
    "falcon_h1": _MAMBA,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"num_heads": 8},
    "zamba2": {"mamba_headdim": 16, "hybrid_layer_ids": [1, 3]},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "qwen4_exp_text": _INDEXER,
    "chameleon": _IMAGE_TOKENS,
    "emu3": _IMAGE_TOKENS,
    "dots1": {"n_shared_experts": 1},
    "kolibri1_1": {"index_layers": None},
    "mistral4": {"head_dim": 16, "rope_parameters": None},
    "reformer": {"axial_pos_embds": False},
    "xlnet": {"d_head": 16},
    "xmod": {"default_language": "en_XX"},
    "glm4v_moe_text": _rotary(2, 1, 1),
    "ernie4_5_vl_moe_text": _rotary(3, 3, 2),
    **dict.fromkeys(
        ("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"),
        _rotary(2, 3, 3),
    ),
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "cosmos3_edge_text"), _rotary(2, 3, 3)),
}


def tiny_model(kind: str, config=None) -> torch.nn.Module:
    """It runs eager attention. Where the architecture has a vision tower, so does the model."""
    auto = AutoModelForImageTextToText if kind in IMAGE_TEXT else AutoModelForCausalLM
    config = config or tiny_config(kind)
    with mock.patch.object(AutoModel, "from_config", _without_timm):
        with torch.device("meta"):
            if (weights := auto.from_config(deepcopy(config)).num_parameters()) > _MOST_WEIGHTS:
                raise ValueError(f"it still has {weights:,} weights")
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation="eager").float()
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # with the usual decay, a wrong state is forgotten at once
            weight.data.fill_(-3)
        elif weight.dim() > 1:  # large enough that a wrong mask moves scores by whole nats
            weight.data.normal_(0, 0.1)
    return model.eval()


def save(model, folder) -> None:
    """With a tokenizer that knows only numbers, since these models are given token ids."""
    model.save_pretrained(folder)
    words = {str(number): number for number in range(VOCABULARY)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="2"))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)


def tiny_config(kind: str):
    config = CONFIG_MAPPING[kind]
    return config.from_dict(_shrunk(config().to_dict(), count(FIRST_SPECIAL_ID)))


def _without_timm(config, build=AutoModel.from_config, **options):
    """A tower from the timm package gets a stand-in, since text never reaches it."""
    return torch.nn.Linear(2, 2) if hasattr(config, "do_pooling") else build(config, **options)


def _shrunk(settings: dict, special_ids) -> dict:
    kinds = next((settings[key] for key in _LAYER_LISTS if settings.get(key)), [])
    layers = len(kinds) or settings.get("num_hidden_layers") or 0
    # One layer of each type, and again if there is room.
    firsts = [kinds.index(kind) for kind in dict.fromkeys(kinds)] or [0, layers - 1]
    kept = (firsts * LAYERS)[:LAYERS]
    small = {}
    for name, value in settings.items():
        name = str(name)
        if isinstance(value, dict) and name.endswith(("config", "coder")):
            value = _shrunk(value, special_ids)
        elif re.fullmatch(r"_?(bos|eos|pad|sep|cls|decoder_start)_token_id", name):
            value = value if value is None else 1 if "pad" in name else 0
        elif type(value) is int and name.endswith(("_id", "token_index")):
            value = next(special_ids)
        elif value is None and name in _REQUIRED:
            value = _sized(name, 2)
        elif isinstance(value, list) and len(value) == layers:
            value = [_sized(name, value[index]) for index in kept]
        else:
            value = _sized(name, value)
        if name not in _DERIVED:
            small[name] = value
    if "is_decoder" in small:
        small["is_decoder"] = True
    if "kv_lora_rank" in small:
        small |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in small else {})
    return small | _OWN_SETTINGS.get(settings.get("model_type"), {})


def _sized(name: str, value):
    if type(value) is not int or value <= 0:
        return value
    size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)), value)
    return value if value == 1 else size
