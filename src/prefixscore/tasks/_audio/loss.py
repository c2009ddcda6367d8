"""The audio-loss task: how well does an OmniVoice checkpoint restore masked audio tokens?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from prefixscore._errors import RowError, UsageError, check_finite, each
from prefixscore._model import Model
from prefixscore._table.losses import mean_loss, report_losses, tally_losses
from prefixscore._table.task import Result, Row
from prefixscore._text.rule import check_length, check_vocabulary
from prefixscore.tasks._audio.config import read_audio_config
from prefixscore.tasks._audio.sample import AudioSample
from prefixscore.tasks._audio.task import AudioTask

if TYPE_CHECKING:
    from prefixscore.tasks._audio.model import AudioModel


@dataclass(frozen=True, kw_only=True)
class AudioLossTask(AudioTask):
    """Adds `loss`, `codebook_loss_sums` and `codebook_counts` to audio rows."""

    name = "audio-loss"
    _defaults: ClassVar[Mapping[str, Any]] = {
        "mask_ratio_range": (0.5, 0.5),
        "drop_cond_ratio": 0,
        "language_ratio": 1,
        "instruct_ratio": 1,
        "use_pinyin_ratio": 0,
        "only_instruct_ratio": 0,
    }

    def result_fields(self) -> list[pa.Field]:
        return [
            pa.field("loss", pa.float64()),
            pa.field("codebook_loss_sums", pa.list_(pa.float64())),
            pa.field("codebook_counts", pa.list_(pa.int32())),
        ]

    def identity(self) -> dict[str, Any]:
        settings = super().identity()
        del settings["settings num_audio_codebook"], settings["settings audio_mask_id"]
        return settings  # the checkpoint fixes those two

    def check(self, model: Model) -> None:
        for name, own in read_audio_config(model).fixed_settings.items():
            if (asked := (self.settings or {}).get(name)) not in (None, own):
                raise UsageError(f"the setting {name} is {asked}, but the checkpoint's is {own}")
        _ = model.tokenizer

    def load(self, model: Model) -> None:
        _audio_model(model)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[AudioSample | RowError]:
        settings = replace(self._parsed, **read_audio_config(model).fixed_settings)

        def sample_of(row: Row) -> AudioSample:
            sample = self._draw(model, row, settings)
            check_length(sample.length, model.limits.context)
            check_vocabulary(sample.input_ids[0, ~sample.audio_mask].max(initial=0), model.limits)
            return sample

        return each(sample_of, rows)

    def run(self, model: Model, rows: Sequence[AudioSample]) -> Iterator[Result | RowError]:
        audio, warnings = _audio_model(model), self._warnings(model)
        return each(partial(_as_row, audio.config.weights, warnings), rows, audio.loss_sums(rows))

    def tally(self, table: pa.Table) -> Counter[str]:
        losses = table[self.column_prefix + "loss"].drop_null().to_pylist()
        return tally_losses(losses, [1] * len(losses))

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return {"loss": mean_loss(totals)} if totals["weight"] else {}

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return report_losses(totals, "rows")


def _audio_model(model: Model) -> "AudioModel":
    from prefixscore.tasks._audio.model import AudioModel

    return model.keep(AudioModel, lambda: AudioModel(model))


def _as_row(
    weights: Sequence[float], warnings: list[str], sample: AudioSample, sums: np.ndarray
) -> Result:
    check_finite(sums, what="loss")
    counts = (sample.labels >= 0).sum(1)
    result: Result = {"codebook_loss_sums": sums.tolist(), "codebook_counts": counts.tolist()}
    if not counts.any():
        return result | {"warnings": [*warnings, "nothing masked: the row has no loss"]}
    loss = np.average(sums / np.maximum(counts, 1), weights=weights)
    return result | {"loss": float(loss), "warnings": warnings}
