"""A masked audio sample, as OmniVoice trains on. The simple form is the same without a style."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from prefixscore._table.cells import IGNORED
from prefixscore.tasks._audio.markers import (
    DENOISE,
    INSTRUCT,
    LANGUAGE,
    TEXT,
    MarkedEncoder,
    between,
)
from prefixscore.tasks._audio.row import AudioRow
from prefixscore.tasks._audio.settings import AudioSettings


@dataclass(frozen=True, slots=True)
class AudioSample:
    input_ids: NDArray[np.int64]
    """[codebooks, length]"""
    labels: NDArray[np.int64]
    """[codebooks, length]"""
    audio_mask: NDArray[np.bool_]
    """[length]"""

    @property
    def length(self) -> int:
        return len(self.audio_mask)

    @property
    def size(self) -> int:
        return self.input_ids.size


def draw_sample(
    row: AudioRow, settings: AudioSettings, encoder: MarkedEncoder, rng: np.random.Generator
) -> AudioSample:
    # Every draw is always made, so that changing one ratio leaves the other choices as they were.
    drop, prompt, mask, language, instruct, only_instruct, pinyin = rng.random(7).tolist()
    cells = rng.random(row.tokens.shape)

    text: list[int] = []
    prompt_ratio = 0.0
    if drop >= settings.drop_cond_ratio or row.clean_start is not None:
        prompt_ratio = _within(settings.prompt_ratio_range, prompt)
        if not settings.simple:
            use_instruct = instruct < settings.instruct_ratio
            if use_instruct and only_instruct < settings.only_instruct_ratio:
                prompt_ratio = 0.0
            text += _style(row, encoder, language < settings.language_ratio, use_instruct)
        spoken = row.pinyin if row.pinyin and pinyin < settings.use_pinyin_ratio else row.text
        text += encoder.encode(between(TEXT, spoken))

    codebooks, frames = row.tokens.shape
    masked = cells < _within(settings.mask_ratio_range, mask)
    masked[:, : int(frames * prompt_ratio) if row.clean_start is None else row.clean_start] = False
    repeated = np.tile(np.array(text, np.int64), (codebooks, 1))
    return AudioSample(
        np.hstack([repeated, np.where(masked, settings.audio_mask_id, row.tokens)]),
        np.hstack([np.full_like(repeated, IGNORED), np.where(masked, row.tokens, IGNORED)]),
        np.arange(len(text) + frames) >= len(text),
    )


def _style(row: AudioRow, encoder: MarkedEncoder, language: bool, instruct: bool) -> list[int]:
    return encoder.encode(
        [
            *([] if row.clean_start is None else [(DENOISE, "")]),
            *between(LANGUAGE, row.language if row.language and language else "None"),
            *between(INSTRUCT, row.instruct if row.instruct and instruct else "None"),
        ]
    )


def _within(bounds: tuple[float, float], fraction: float) -> float:
    return bounds[0] + (bounds[1] - bounds[0]) * fraction
