import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from prefixscore._model.model import tokenizer_only
from prefixscore.tasks._audio.markers import MarkedEncoder
from prefixscore.tasks._audio.row import parse_row
from prefixscore.tasks._audio.sample import draw_sample
from prefixscore.tasks._audio.settings import parse_settings


class AudioProcessor:
    """Draws masked training samples from rows of audio tokens, in OmniVoice's format.

    `tokenizer` is a transformers tokenizer, a Hub name or a folder. `settings` holds what a
    `--settings` file does; a bad one raises `UsageError`.
    """

    def __init__(self, tokenizer: Any, settings: Mapping[str, Any] | None = None) -> None:
        self._settings = parse_settings(settings)
        self._encoder = MarkedEncoder(tokenizer_only(tokenizer).tokenizer)
        for warning in self._encoder.warnings(simple=self._settings.simple):
            warnings.warn(warning, stacklevel=2)

    def __call__(self, row: Mapping[str, Any], rng: np.random.Generator) -> dict[str, Any]:
        """`input_ids`, `labels`, `audio_mask` and `length`. A bad row raises `RowError`."""
        sample = draw_sample(parse_row(row, self._settings), self._settings, self._encoder, rng)
        return {
            "input_ids": torch.from_numpy(sample.input_ids),
            "labels": torch.from_numpy(sample.labels),
            "audio_mask": torch.from_numpy(sample.audio_mask),
            "length": sample.length,
        }
