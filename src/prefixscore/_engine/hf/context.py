"""How long a path may be, from a model's text config alone."""

from typing import Any

_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")


def context_of(config: Any) -> int | None:
    """None if the model names no limit."""
    lengths = (getattr(config, key, None) for key in _KEYS)
    length = next((length for length in lengths if length and length > 0), None)
    return length and max(_extended(length, rope) for rope in ropes_of(config))


def ropes_of(config: Any) -> list[dict[str, Any]]:
    """The rotary embeddings' parameters: one set, or one for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]


def _extended(length: int, rope: dict[str, Any]) -> int:
    kind, factor = rope.get("rope_type"), rope.get("factor") or 1
    if kind == "yarn":
        return max(length, int(rope.get("original_max_position_embeddings", length) * factor))
    return int(length * factor) if kind == "dynamic" else length
