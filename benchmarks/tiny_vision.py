"""A tiny random vision-language model with a processor that fits it, and pictures to show it."""

import copy
import inspect

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from benchmarks import tiny
from prefixscore._images.loading import without_video

# What processors ask of their tokenizers, and the tokens that some name themselves.
_NAMED = [
    *("image", "video", "audio", "boi", "eoi", "boa", "eoa", "vision_start", "vision_end"),
    *("image_start", "image_end", "video_start", "video_end", "start_image", "end_image"),
    *("image_break", "image_boundary"),
]
_OTHERS = ["<fake_token_around_image>", "<end_of_utterance>", "<global-img>"]
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: "
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}"
    "<end>\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def _square(side: int) -> dict:
    return {"height": side, "width": side}


_QWEN = {
    "text": "<vision_start><image><vision_end>",
    "images": {"size": {"shortest_edge": 32 * 32, "longest_edge": 128 * 128}, "patch_size": 8},
    "vision": {"patch_size": 8, "out_hidden_size": 64, "window_size": 32},
}
_QWEN3 = _QWEN | {
    "vision": _QWEN["vision"] | {"deepstack_visual_indexes": [0, 2], "num_position_embeddings": 64},
    "rope": [2, 3, 3],
}
_QWEN3_5 = _QWEN3 | {"rope": [1, 1, 0]}
_CLIP = {
    "images": {"size": {"shortest_edge": 32}, "crop_size": _square(32)},
    "vision": {"image_size": 32, "patch_size": 8},
    "processor": {
        "patch_size": 8,
        "vision_feature_select_strategy": "default",
        "num_additional_image_tokens": 1,
    },
}
_PINPOINTS = {"image_grid_pinpoints": [[32, 64], [64, 32], [64, 64]]}
_SMOL = {
    "images": {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}},
    "vision": {"image_size": 32, "patch_size": 8},
    "processor": {"image_seq_len": 4},
}
# For each family: what its template writes for an image, and settings that shrink its parts.
FAMILIES: dict[str, dict] = {
    **dict.fromkeys(["qwen2_vl", "qwen2_5_vl"], _QWEN),
    **dict.fromkeys(["qwen3_vl", "qwen3_vl_moe"], _QWEN3),
    **dict.fromkeys(["qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"], _QWEN3_5),
    **dict.fromkeys(["glm4v", "glm4v_moe", "glm46v", "exaone4_5", "lfm3_vl"], _QWEN),
    "paligemma": {
        "images": {"size": _square(32), "image_seq_length": 16},
        "vision": _CLIP["vision"],
    },
    "llava": _CLIP,
    "vipllava": _CLIP | {"config": {"vision_feature_layers": [-2, -3]}},
    "llava_next": _CLIP | {"images": _CLIP["images"] | _PINPOINTS, "config": _PINPOINTS},
    "llava_onevision": {
        "images": {"size": _square(32)} | _PINPOINTS,
        "vision": _CLIP["vision"],
        "processor": {"num_image_tokens": 16, "vision_feature_select_strategy": "full"},
        "config": _PINPOINTS,
    },
    "idefics3": _SMOL,
    "idefics2": {
        "images": {"size": {"shortest_edge": 24, "longest_edge": 32}},
        "vision": _CLIP["vision"],
        "processor": {"image_seq_len": 64},
    },
    "gemma3": {
        "text": "<boi>",
        "images": {"size": _square(48)},
        "vision": {"image_size": 48, "patch_size": 8},
        "processor": {"image_seq_length": 36},  # more than its window
        "config": {"mm_tokens_per_image": 36},
    },
    "gemma4": {
        "images": {"max_soft_tokens": 70},
        "vision": tiny.tiny_config("gemma4_vision").to_dict(),
        "language": {"use_bidirectional_attention": "vision"},
    },
    "internvl": {
        "images": {"size": _square(32), "max_patches": 4},
        "vision": {"image_size": [32, 32], "patch_size": [8, 8]},
        "processor": {"image_seq_length": 4},
    },
    "deepseek_vl": {
        "images": {"size": _square(32)},
        "vision": _CLIP["vision"],
        "processor": {"num_image_tokens": 16},
    },
    "mllama": {
        "images": {"size": _square(32)},
        "vision": _CLIP["vision"] | {"intermediate_layers_indices": [1], "vision_output_dim": 128},
        "language": {"cross_attention_layers": [1]},
    },
}


def tiny_processor(kind: str):
    """Its tokenizer knows only bytes. A family that is not listed gets its defaults."""
    family, config = FAMILIES.get(kind, {}), transformers.CONFIG_MAPPING[kind]
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    words = {word: number for number, word in enumerate(["<end>", "<pad>", "<bos>", *letters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    named = {f"{name}_token": f"<{name}>" for name in _NAMED} | {"context_image_token": "<image>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        eos_token="<end>",
        pad_token="<pad>",
        bos_token="<bos>",
        model_specific_special_tokens=named,
    )
    tokenizer.add_tokens(_OTHERS, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE.replace("IMAGE", family.get("text", "<image>"))

    maker = without_video(transformers.PROCESSOR_MAPPING[config])
    known = config in transformers.IMAGE_PROCESSOR_MAPPING
    own = config if known else transformers.CONFIG_MAPPING[kind.removesuffix("_moe")]
    if "pil" not in (backends := transformers.IMAGE_PROCESSOR_MAPPING[own]):
        raise ImportError("its image processor needs torchvision")
    images = backends["pil"](**family.get("images", {}))
    parts = {"image_processor": images, "tokenizer": tokenizer, "video_processor": {}}
    if "feature_extractor" in maker.get_attributes():
        parts["feature_extractor"] = transformers.FEATURE_EXTRACTOR_MAPPING[config]()
    taken = {name: parts[name] for name in inspect.signature(maker).parameters if name in parts}
    return maker(**taken, chat_template=tokenizer.chat_template, **family.get("processor", {}))


def tiny_vision_model(kind: str, processor) -> torch.nn.Module:
    family, settings = FAMILIES.get(kind, {}), tiny.tiny_config(kind).to_dict()
    ids = processor.tokenizer.get_vocab()
    for name in settings:
        token = f"<{name.removesuffix('_token_id').removesuffix('_token_index')}>"
        settings[name] = ids.get(token, settings[name])
    settings |= family.get("config", {})
    settings["vision_config"] = (settings["vision_config"] or {}) | family.get("vision", {})
    settings["text_config"] |= family.get("language", {})
    if sections := family.get("rope"):
        settings["text_config"]["rope_parameters"]["mrope_section"] = sections
    model = tiny.tiny_model(kind, transformers.CONFIG_MAPPING[kind].from_dict(settings))
    for name, weight in model.named_parameters():
        if "mm_input_projection" in name:  # Gemma's would make all images alike
            weight.data.normal_(0, 1)
        elif "cross_attn" in name and name.endswith("gate"):  # they start shut
            weight.data.fill_(1)
    return model


def save(model, processor, folder) -> str:
    model.save_pretrained(folder)
    saved = copy.copy(processor)
    saved.__class__ = type(processor).__base__
    if hasattr(saved, "video_processor"):
        saved.get_attributes = lambda: [a for a in processor.get_attributes() if "video" not in a]
        del saved.video_processor
    saved.save_pretrained(folder)
    return str(folder)


def noise(seed: int, width: int = 64, height: int = 48) -> Image.Image:
    """Patches of random colours, which survive being scaled down."""
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    return Image.fromarray(colours).resize((width, height), Image.Resampling.NEAREST)


@torch.inference_mode()
def own_log_probs(model, processor, messages, images, reply: str, **options) -> list[float]:
    """Of the reply's tokens, by the model's own chat template, processor and forward."""
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    inputs = processor(text=[prompt + reply], images=[images], return_tensors="pt", **options)
    count = len(processor.tokenizer(reply, add_special_tokens=False)["input_ids"])
    log_probs = model(**inputs, use_cache=False).logits[0, -count - 1 : -1].log_softmax(-1)
    return log_probs.gather(1, inputs["input_ids"][0, -count:, None])[:, 0].tolist()
