"""What an OmniVoice checkpoint says about itself. Free of torch, so that checking it is quick."""

from dataclasses import dataclass
from typing import Any

from prefixscore._errors import UsageError
from prefixscore._model import Model

_KEYS = (
    "llm_config",
    "num_audio_codebook",
    "audio_vocab_size",
    "audio_mask_id",
    "audio_codebook_weights",
)


@dataclass(frozen=True)
class AudioConfig:
    backbone: dict[str, Any]
    codebooks: int
    vocabulary: int
    """Of one codebook, with the mask."""
    mask_id: int
    weights: list[float]

    @property
    def fixed_settings(self) -> dict[str, Any]:
        return {"num_audio_codebook": self.codebooks, "audio_mask_id": self.mask_id}


def read_audio_config(model: Model) -> AudioConfig:
    if model.checkpoint.adapter:
        raise UsageError("an OmniVoice checkpoint cannot take an adapter; merge it in first")
    with model.checkpoint.loading("config"):
        saved = model.checkpoint.source.read_json("config.json")
        if missing := [key for key in _KEYS if saved.get(key) is None]:
            raise UsageError(
                f"{model.checkpoint.name} is not an OmniVoice checkpoint: "
                f"it has no config.json that gives {missing[0]}"
            )
        config = AudioConfig(*(saved[key] for key in _KEYS))
        weights = config.weights
        if len(weights) != config.codebooks or min(weights) < 0 or not sum(weights) > 0:
            raise ValueError("audio_codebook_weights needs a weight of 0 or more for each codebook")
        if not 0 < config.mask_id < config.vocabulary:
            raise ValueError("audio_mask_id is outside audio_vocab_size")
    return config
