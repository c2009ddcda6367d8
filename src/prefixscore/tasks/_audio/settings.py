"""The ratios by which audio samples are drawn, under OmniVoice's names."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import Any

from prefixscore._errors import UsageError


@dataclass(frozen=True)
class AudioSettings:
    num_audio_codebook: int = 8
    audio_mask_id: int = 1024
    simple: bool = False
    drop_cond_ratio: float = 0.1
    prompt_ratio_range: tuple[float, float] = (0.0, 0.3)
    mask_ratio_range: tuple[float, float] = (0.0, 1.0)
    language_ratio: float = 0.8
    use_pinyin_ratio: float = 0.3
    instruct_ratio: float = 1.0
    only_instruct_ratio: float = 0.5


def parse_settings(*layers: Mapping[str, Any] | None) -> AudioSettings:
    """The defaults, with each layer laid over the last. Other keys are ignored."""
    values = {}
    for layer in layers:
        if not isinstance(layer, Mapping | None):
            raise UsageError(
                f"the settings must be an object of names and values, not {layer!r:.60}"
            )
        for field in fields(AudioSettings):
            if layer and field.name in layer:
                values[field.name] = _checked(field.name, layer[field.name], type(field.default))
    return AudioSettings(**values)


def _checked(name: str, value: Any, kind: type) -> Any:
    if kind is bool:
        valid, expected = isinstance(value, bool), "true or false"
    elif kind is int:
        valid = _is_number(value) and 1 <= value < 2**31 and not value % 1
        expected = "a whole number of 1 or more"
    elif kind is float:
        valid, expected = _is_ratio(value), "a number from 0 to 1"
    else:
        is_pair = isinstance(value, list | tuple) and len(value) == 2
        valid = is_pair and all(map(_is_ratio, value)) and value[0] <= value[1]
        expected = "[low, high], with 0 <= low <= high <= 1"
    if not valid:
        raise UsageError(f"the setting {name} must be {expected}, not {value!r:.60}")
    return tuple(map(float, value)) if kind is tuple else kind(value)


def _is_ratio(value: Any) -> bool:
    return _is_number(value) and 0 <= value <= 1


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
