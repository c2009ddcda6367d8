"""What a model's config says about sharing: the faults that a short probe could not see."""

from dataclasses import dataclass

from prefixscore._engine.hf.backbone import Backbone

_ATTENTION_LAYERS = {"attention", "full_attention", "sliding_attention", "chunked_attention"}


@dataclass(frozen=True)
class LengthLimit:
    """Paths, and passes, of more than `tokens` cannot be shared."""

    tokens: int
    reason: str


def is_recurrent(backbone: Backbone) -> bool:
    stateful = getattr(backbone.model, "_is_stateful", False)
    return stateful or bool(_other_layers(backbone) - {"conv", "indexed_attention"})


def reason_not_to_pack(backbone: Backbone) -> str | None:
    config = backbone.config
    if others := _other_layers(backbone):
        return f"its {', '.join(sorted(others))} layers cannot run a forest"
    if is_recurrent(backbone):
        return "its recurrent layers cannot run a forest"
    if getattr(config, "alibi", False) or hasattr(backbone.body, "build_alibi_tensor"):
        return "its ALiBi biases follow packed positions"
    return None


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
    return min(limits, key=lambda limit: limit.tokens, default=None)


def _other_layers(backbone: Backbone) -> set[str]:
    keys = ("layer_types", "layers_block_type", "block_types")
    kinds = {kind for key in keys for kind in getattr(backbone.config, key, None) or ()}
    return kinds - _ATTENTION_LAYERS
