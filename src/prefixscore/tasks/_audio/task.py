"""Audio-token rows: how their samples are drawn, and the task that writes those out."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, ClassVar

import pyarrow as pa

from prefixscore._errors import RowError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.task import Result, Row, Task
from prefixscore.tasks._audio.markers import MarkedEncoder
from prefixscore.tasks._audio.row import OPTIONAL_FIELDS, parse_row
from prefixscore.tasks._audio.sample import AudioSample, draw_sample
from prefixscore.tasks._audio.settings import AudioSettings, parse_settings

_LONGEST_TEXT = 40960  # tokens; only a text far past this is refused before it is tokenised


@dataclass(frozen=True, kw_only=True)
class AudioTask(Task[AudioSample]):
    """What the samples and the loss share: given the same options, they draw the same masks."""

    _defaults: ClassVar[Mapping[str, Any]] = {}

    settings: Mapping[str, Any] | None = None
    """What a `--settings` file holds."""
    seed: int = option(0, help="Another seed gives every row other draws.")

    def __post_init__(self) -> None:
        super().__post_init__()
        _ = self._parsed  # refuses bad settings

    @cached_property
    def _parsed(self) -> AudioSettings:
        return parse_settings(self._defaults, self.settings)

    def required_columns(self) -> list[tuple[str, ...]]:
        return [("audio_tokens",), ("text", "label")]

    def optional_columns(self) -> list[str]:
        return [*OPTIONAL_FIELDS, self.column_prefix + "source_row"]

    def prompt_columns(self) -> list[str]:
        return ["text", "label"]

    def identity(self) -> dict[str, Any]:
        # One entry each, so that a refused resume names the setting that changed.
        each = {f"settings {name}": value for name, value in asdict(self._parsed).items()}
        return {k: v for k, v in super().identity().items() if k != "settings"} | each

    def _draw(self, model: Model, row: Row, settings: AudioSettings) -> AudioSample:
        parsed = parse_row(row, settings)
        for text in (parsed.text, parsed.pinyin, parsed.instruct, parsed.language):
            model.tokenizer.refuse_huge(text or "", _LONGEST_TEXT, "a text")
        rng = parsed.generator(int(self.seed), row.get(self.column_prefix + "source_row"))
        return draw_sample(parsed, settings, _encoder(model), rng)

    def _warnings(self, model: Model) -> list[str]:
        return _encoder(model).warnings(simple=self._parsed.simple)


@dataclass(frozen=True, kw_only=True)
class AudioSamplesTask(AudioTask):
    """Adds `input_ids`, `labels`, `audio_mask` and `length` to audio rows. Loads no weights."""

    name = "samples audio"

    def result_fields(self) -> list[pa.Field]:
        grid = pa.list_(pa.list_(pa.int64()))
        fields = {"input_ids": grid, "labels": grid, "audio_mask": pa.list_(pa.bool_())}
        return list(pa.schema(fields | {"length": pa.int32()}))

    def check(self, model: Model) -> None:
        _ = model.tokenizer

    def load(self, model: Model) -> None:
        _encoder(model)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[AudioSample | RowError]:
        return each(lambda row: self._draw(model, row, self._parsed), rows)

    def run(self, model: Model, rows: Sequence[AudioSample]) -> list[Result]:
        warnings = self._warnings(model)
        return [
            {
                "input_ids": list(sample.input_ids),
                "labels": list(sample.labels),
                "audio_mask": sample.audio_mask,
                "length": sample.length,
                "warnings": warnings,
            }
            for sample in rows
        ]


def _encoder(model: Model) -> MarkedEncoder:
    return model.keep(MarkedEncoder, lambda: MarkedEncoder(model.tokenizer))
