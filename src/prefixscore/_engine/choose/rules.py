"""What a model's config says about sharing: the faults that a short probe could not see."""

from dataclasses import dataclass

from torch import nn

from prefixscore._engine.hf.backbone import Backbone

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}
_MIXING_LAYERS = {"linear_attention", "mamba", "conv", "hybrid"}
_TOKENWISE_LAYERS = {"mlp", "moe"}
_ROUNDING = {"Linear8bitLt", "FP8Linear"}


@dataclass(frozen=True)
class LengthLimit:
    """Paths, and passes, of more than `tokens` cannot be shared."""

    tokens: int
    reason: str
    can_fork: bool = False
    """Whether it is only the forest that cannot hold a longer path."""


def is_recurrent(backbone: Backbone) -> bool:
    stateful = getattr(backbone.model, "_is_stateful", False)
    return stateful or bool(_other_layers(backbone) - {"conv", "indexed_attention"})


def reason_not_to_pack(backbone: Backbone) -> str | None:
    config = backbone.config
    others = _other_layers(backbone)
    if _is_known_hybrid(backbone):
        others -= _MIXING_LAYERS | _TOKENWISE_LAYERS
        if getattr(config, "indexer_budget", None):
            others.discard("indexed_attention")
    elif not others and (is_recurrent(backbone) or backbone.mixers):
        others = {"recurrent"}
    if others:
        return f"its {', '.join(sorted(others))} layers cannot run a forest"
    if getattr(config, "alibi", False) or hasattr(backbone.body, "build_alibi_tensor"):
        return "its ALiBi biases follow packed positions"
    return None


def rounds_activations(backbone: Backbone) -> bool:
    """Whether its layers quantise their inputs. The last digit of a sum then decides how a value
    is rounded, and in LLM.int8 so do the other tokens of the pass."""
    schemes = (getattr(module, "quantization_scheme", None) for module in backbone.body.modules())
    return any(type(module).__name__ in _ROUNDING for module in backbone.body.modules()) or any(
        scheme.input_activations or scheme.output_activations for scheme in filter(None, schemes)
    )


def length_limit(backbone: Backbone) -> LengthLimit | None:
    config, limits = backbone.config, []
    for rope in backbone.ropes:
        kind, trained = rope.get("rope_type"), rope.get("original_max_position_embeddings")
        if kind == "dynamic":
            limits.append(LengthLimit(config.max_position_embeddings, "dynamic RoPE"))
        elif trained and (kind == "longrope" or "long_mscale" in rope):
            limits.append(LengthLimit(trained, "longrope"))
        elif trained and rope.get("llama_4_scaling_beta"):
            limits.append(LengthLimit(trained, "attention temperature"))
    if getattr(config, "attn_temperature_tuning", False):
        limits.append(LengthLimit(int(config.floor_scale) - 1, "attention temperature"))
    if selected := getattr(config, "index_topk", None):
        limits.append(LengthLimit(selected, "sparse attention"))
    if budget := getattr(config, "indexer_budget", None):  # up to which its indexer picks every key
        whole_groups = budget - budget % config.indexer_compress_ratio
        limits.append(LengthLimit(whole_groups, "sparse attention", can_fork=not limits))
    return min(limits, key=lambda limit: limit.tokens, default=None)


def _is_known_hybrid(backbone: Backbone) -> bool:
    """Whether every layer that mixes tokens outside attention does so in a way that we know."""
    inside = {part for mixer in backbone.mixers for part in mixer.modules()}
    for module in set(backbone.body.modules()) - inside:
        if isinstance(module, nn.Conv1d) or hasattr(module, "A_log"):
            return False
    mixing = max(sum(kind in _MIXING_LAYERS for kind in kinds) for kinds in _layer_lists(backbone))
    return len(backbone.mixers) >= max(1, mixing)


def _other_layers(backbone: Backbone) -> set[str]:
    return {kind for kinds in _layer_lists(backbone) for kind in kinds} - _ATTENTION_LAYERS


def _layer_lists(backbone: Backbone) -> list[list[str]]:
    keys = ("layer_types", "layers_block_type", "block_types")
    return [getattr(backbone.config, key, None) or [] for key in keys]
