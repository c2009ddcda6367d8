"""Tiny checkpoints in the layouts that each scheme's own tools publish."""

import json
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support import save_model, tiny_module, tiny_tokenizer

GROUP = 32


def dense_module(kind="llama", **settings):
    return tiny_module(kind, hidden_size=64, intermediate_size=128, **settings)


def fp8(folder):
    def pack(weight):
        blocks = weight.unflatten(0, (-1, GROUP)).unflatten(2, (-1, GROUP))
        scale = blocks.abs().amax((1, 3), keepdim=True) / 448
        packed = (blocks / scale).reshape(weight.shape).to(torch.float8_e4m3fn)
        return {"weight": packed, "weight_scale_inv": scale[:, 0, :, 0]}

    settings = {"activation_scheme": "dynamic", "weight_block_size": [GROUP, GROUP]}
    return _repacked(folder, pack, {"quant_method": "fp8", **settings})


def gptq(folder):
    def pack(weight):
        levels, scales = _four_bits(weight)
        return {
            "qweight": _words(levels.T).T,
            "qzeros": _words(torch.full(scales.shape, 7)),  # this format stores them less one
            "scales": scales,
            "g_idx": torch.arange(len(levels), dtype=torch.int32) // GROUP,
        }

    settings = {"bits": 4, "group_size": GROUP, "sym": True, "desc_act": False}
    return _repacked(folder, pack, {"quant_method": "gptq", **settings})


def awq(folder):
    def pack(weight):
        levels, scales = _four_bits(weight)
        interleaved = levels.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1)
        zeros = _words(torch.full(scales.shape, 8))
        return {"qweight": _words(interleaved), "qzeros": zeros, "scales": scales}

    settings = {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    return _repacked(folder, pack, {"quant_method": "awq", **settings})


def mxfp4(folder):
    """GPT-OSS's experts, as pairs of 4-bit floats with a power of two for each 32."""
    shape = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
    file = Path(save_model(folder, dense_module("gpt_oss", **shape)), "model.safetensors")
    weights = load_file(file)
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        weights[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.randint(122, 124, blocks, dtype=torch.uint8)
    save_file(weights, file, {"format": "pt"})
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return marked(folder, {"quant_method": "mxfp4", "modules_to_not_convert": kept})


def bitsandbytes(folder, dtype=torch.float32, **settings):
    dense = save_model(Path(folder, "dense"), dense_module().to(dtype))
    config = BitsAndBytesConfig(**settings)
    module = AutoModelForCausalLM.from_pretrained(dense, quantization_config=config)
    return save_model(folder, module)


def compressed_tensors(folder, preset):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    module, scheme = dense_module().bfloat16(), q.preset_name_to_scheme(preset, ["Linear"])
    if scheme.weights.group_size:
        scheme.weights.group_size = GROUP
    config = q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    q.apply_quantization_config(module, config)
    for layer in module.modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.data.view(*layer.weight_scale.shape, -1)
            layer.weight_scale.data = calculate_qparams(*groups.aminmax(dim=-1), scheme.weights)[0]
    compressor = ModelCompressor.from_pretrained_model(module)
    compressor.compress_model(module)
    save_model(folder, module)
    compressor.update_config(folder)
    return str(folder)


def gguf(file, module, tokenizer=None, pre="gpt-2", **extras):
    """A Llama in Q8_0, as llama.cpp's converter writes it. `extras` are more keys or tensors."""
    import gguf

    config, tokenizer = module.config, tokenizer or tiny_tokenizer()
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_name("tiny")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    _add_tokenizer(writer, tokenizer, config.vocab_size, pre)
    for name, value in extras.items():
        if isinstance(value, np.ndarray):
            writer.add_tensor(name, value)
        else:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates adjacent pairs
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        kind = gguf.GGMLQuantizationType["Q8_0" if weight.dim() == 2 else "F32"]
        packed = gguf.quantize(weight.detach().numpy(), kind)
        writer.add_tensor(names.get_name(name, [".weight"]), packed, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return str(file)


def _add_tokenizer(writer, tokenizer, size, pre):
    tokens = [tokenizer.convert_ids_to_tokens(n) or f"[PAD{n}]" for n in range(size)]
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list(tokens)
    writer.add_token_types([3 if n in tokenizer.added_tokens_decoder else 1 for n in range(size)])
    writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_eos_token_id(tokenizer.eos_token_id)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.chat_template)


def _four_bits(weight):
    """[inputs, outputs] levels from 0 to 15 around 8, and a scale for each group of inputs."""
    groups = weight.T.unflatten(0, (-1, GROUP))
    scales = (groups.abs().amax(1) / 7).half()
    return ((groups / scales[:, None]).round().long() + 8).flatten(0, 1), scales


def _words(levels):
    return (levels.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def _repacked(folder, pack, settings):
    file = Path(save_model(folder, dense_module().bfloat16()), "model.safetensors")
    weights = load_file(file)
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        for part, values in pack(weights.pop(name).float()).items():
            weights[name.removesuffix("weight") + part] = values.contiguous()
    save_file(weights, file, {"format": "pt"})
    return marked(folder, settings)


def marked(folder, settings):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"quantization_config": settings}))
    return str(folder)
