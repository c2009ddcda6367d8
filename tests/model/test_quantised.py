"""Quantised checkpoints, against transformers' own forward of the same files."""

import json
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, Mxfp4Config

from prefixscore import Scorer, UsageError
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._model import room
from prefixscore._model.formats.quantised import Quantization
from prefixscore.tasks import PairsTask
from tests.model import schemes
from tests.support import eager_log_probs, near, save_model, tiny_module

PROMPT, CANDIDATES = list(range(5, 45)), [[50, 51, 52], [50, 51, 60, 61], [70]]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
GPU = torch.device("cuda")


def own_forward(folder, **options):
    options = {"dtype": torch.float32, "attn_implementation": "eager"} | options
    module = AutoModelForCausalLM.from_pretrained(folder, **options)
    for layer in module.modules():
        layer.support_avx512bf16_for_cpu = False  # or bitsandbytes would round to bfloat16
    return module


def expected_of(module):
    paths = [PROMPT + candidate for candidate in CANDIDATES]
    return [sum(eager_log_probs(module, path, len(PROMPT))) for path in paths]


def found_by(scorer):
    return [score.log_prob for score in scorer.score(PROMPT, CANDIDATES)]


@pytest.mark.parametrize(
    ("scheme", "make", "options"),
    [
        ("fp8", schemes.fp8, {}),
        ("mxfp4", schemes.mxfp4, {"quantization_config": Mxfp4Config(dequantize=True)}),
        ("bitsandbytes", partial(schemes.bitsandbytes, **NF4), {}),
        ("compressed-tensors", partial(schemes.compressed_tensors, preset="W4A16"), {}),
    ],
)
def test_quantised_weights_are_shared_and_match(scheme, make, options, tmp_path):
    scorer = Scorer(make(tmp_path))
    info = scorer.info
    assert (info.quantization, info.dtype, info.kernel) == (scheme, "float32", "tiled")
    assert found_by(scorer) == near(expected_of(own_forward(tmp_path, **options)))


@pytest.mark.parametrize(("scheme", "backend"), [("gptq", "torch"), ("awq", "torch_awq")])
def test_gptq_and_awq_match(scheme, backend, tmp_path):
    pytest.importorskip("gptqmodel")  # it pins numpy, so the dev extra leaves it out
    scorer = Scorer(getattr(schemes, scheme)(tmp_path))
    assert (scorer.info.quantization, scorer.info.kernel) == (scheme, "tiled")
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    config.quantization_config["backend"] = backend
    assert found_by(scorer) == near(expected_of(own_forward(tmp_path, config=config)))


@pytest.mark.parametrize(
    "make",
    [
        partial(schemes.bitsandbytes, load_in_8bit=True),
        partial(schemes.compressed_tensors, preset="FP8_DYNAMIC"),
        partial(schemes.compressed_tensors, preset="W8A8"),
    ],
)
def test_quantised_activations_run_alone_in_float32(make, tmp_path):
    scorer, module = Scorer(make(tmp_path)), own_forward(tmp_path)
    assert "one path at a time, since its quantised activations" in scorer.mode_reason
    assert found_by(scorer) == near(expected_of(module))
    half = Scorer(tmp_path, dtype="bfloat16")
    assert "activations" not in half.mode_reason
    assert found_by(half) == pytest.approx(found_by(scorer), abs=1.5)


def test_packed_layers_compute_in_the_dtype_that_is_reported(tmp_path):
    schemes.bitsandbytes(tmp_path, torch.bfloat16, **NF4, bnb_4bit_compute_dtype="bfloat16")
    module = own_forward(tmp_path)
    rounded = expected_of(module)
    for layer in module.modules():
        layer.compute_dtype = torch.float32
    torch.nn.Module.float(module)
    assert found_by(Scorer(tmp_path)) == near(expected_of(module)) != rounded
    half = Scorer(tmp_path, dtype="half")
    assert (half.info.dtype, half.mode) == ("float16", "shared")
    assert found_by(half) == pytest.approx(expected_of(module), abs=0.1)
    assert Backbone(module).activation_bytes == Backbone(schemes.dense_module()).activation_bytes


def test_an_adapter_on_packed_weights_gives_pefts_scores(tmp_path):
    import peft

    base = schemes.bitsandbytes(tmp_path / "base", **NF4)
    settings = peft.LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(own_forward(base), settings).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    scorer = Scorer(base, adapter=tmp_path / "adapter")
    assert scorer.mode == "shared" and found_by(scorer) == near(expected_of(adapted))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "pip install gptqmodel"),
        ({"quant_method": "awq", "bits": 4}, "pip install gptqmodel"),
        ({"quant_method": "hqq"}, "only these schemes can be run: fp8"),
        ({"quant_method": "exl9"}, "only these schemes can be run: fp8"),
        ({"quant_method": "compressed-tensors", "transform_config": {"r": 1}}, "transform_config"),
    ],
)
def test_a_scheme_that_cannot_run_is_refused_by_name(settings, cause, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gptqmodel", None)
    schemes.marked(save_model(tmp_path, tiny_module()), settings)
    with pytest.raises(UsageError, match=f"quantised with {settings['quant_method']}.*{cause}"):
        Scorer(tmp_path)


def gpu_options(settings, dtype=torch.float16, has_room=True):
    config = transformers.LlamaConfig(quantization_config=settings)
    options = Quantization.of(config).options(config, GPU, dtype, has_room=has_room)
    return options["config"].quantization_config, options.get("device_map")


def test_on_a_gpu_packed_layers_load_there_and_hub_kernels_are_the_last_resort():
    fp8, awq, there = {"quant_method": "fp8"}, {"quant_method": "awq"}, {"": "cuda"}
    assert gpu_options(fp8) == (fp8 | {"dequantize": True}, None)
    assert gpu_options(fp8, has_room=False) == (fp8 | {"dequantize": False}, there)
    assert gpu_options(awq) == (awq, there)
    assert gpu_options(awq, torch.float32) == (awq | {"backend": "torch_awq"}, there)
    with pytest.raises(ValueError, match="cannot run that in bfloat16"):
        gpu_options(awq, torch.bfloat16)


LLAMA_70B = {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


@pytest.mark.parametrize(
    ("settings", "options", "size"),
    [
        (None, {}, "262.8 GiB in float32, and 16.0 GiB is free; --dtype half"),
        (None, {"task": PairsTask(), "dtype": "half"}, "131.4 GiB in float16, and 16.0 GiB"),
        ({"quant_method": "fp8"}, {"dtype": "bfloat16"}, "131.4 GiB in bfloat16"),
        ({"quant_method": "awq", "bits": 4}, {"dtype": "bfloat16"}, "35.8 GiB in bfloat16"),
    ],
)
def test_a_model_too_large_is_refused_before_its_weights_are_downloaded(
    settings, options, size, hub, tmp_path, monkeypatch
):
    file = Path(save_model(tmp_path / "model", tiny_module()), "config.json")
    quantised = {"quantization_config": settings} if settings else {}
    file.write_text(json.dumps(json.loads(file.read_text()) | LLAMA_70B | quantised))
    hub.add("acme/large", file.parent)
    monkeypatch.setattr(room, "free_bytes", lambda _: 16 << 30)
    with pytest.raises(UsageError, match=f"does not fit on cpu: its weights take {size}"):
        Scorer("acme/large", **options)
    assert not list(tmp_path.glob("hub cache/**/model.safetensors"))
