"""One row of audio tokens and text, checked."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefixscore._errors import RowError
from prefixscore._table.cells import as_text, is_absent
from prefixscore._text.nested import parsed_if_possible
from prefixscore.tasks._audio.settings import AudioSettings

OPTIONAL_FIELDS = ("language_id", "instruct", "text_pinyin", "clean_start_token_idx")


@dataclass(frozen=True, slots=True)
class AudioRow:
    tokens: NDArray[np.int64]
    """[codebooks, frames]"""
    text: str
    language: str | None = None
    instruct: str | None = None
    pinyin: str | None = None
    clean_start: int | None = None

    def generator(self, seed: int, number: object) -> np.random.Generator:
        """Draws that depend on this row alone. Its `number` tells copies of a row apart."""
        digest = hashlib.sha256(ascii((seed, number, self.text)).encode())
        digest.update(self.tokens.astype("<i8").tobytes())
        return np.random.Generator(np.random.PCG64(int.from_bytes(digest.digest())))


def parse_row(row: Mapping[str, Any], settings: AudioSettings) -> AudioRow:
    tokens = _tokens(row.get("audio_tokens"), settings)
    label = parsed_if_possible(row.get("label"))
    present = {
        name: source[name]
        for source in (label if isinstance(label, Mapping) else {}, row)
        for name in ("text", *OPTIONAL_FIELDS)
        if not is_absent(source.get(name))
    }
    if "text" not in present:
        raise RowError("missing text: the row has none, by itself or under 'label'")
    if settings.simple:
        return AudioRow(tokens, as_text(present["text"], "text"))
    start = present.pop("clean_start_token_idx", None)
    texts = {name: as_text(value, name) for name, value in present.items()}
    return AudioRow(
        tokens,
        texts["text"],
        texts.get("language_id"),
        texts.get("instruct"),
        texts.get("text_pinyin"),
        None if start is None else _start_index(start, tokens.shape[1]),
    )


def _tokens(cell: Any, settings: AudioSettings) -> NDArray[np.int64]:
    if is_absent(cell):
        raise RowError("null audio_tokens")
    codebooks = parsed_if_possible(cell)
    if not (_is_list(codebooks) and all(map(_is_list, codebooks))):
        raise RowError(f"bad audio_tokens: expected a list for each codebook, not {cell!r:.60}")
    if len(codebooks) != settings.num_audio_codebook:
        raise RowError(
            f"wrong number of codebooks: the row has {len(codebooks)}, "
            f"and num_audio_codebook is {settings.num_audio_codebook}"
        )
    lengths = sorted(set(map(len, codebooks)))
    if len(lengths) > 1:
        raise RowError(f"ragged codebooks: they have from {lengths[0]} to {lengths[-1]} frames")
    if lengths == [0]:
        raise RowError("no audio: the codebooks have no frames")

    tokens = _whole_numbers(codebooks)
    outside = (tokens < 0) | (tokens >= settings.audio_mask_id)
    if outside.any():
        codebook, frame = np.argwhere(outside)[0]
        raise RowError(
            f"audio token out of range: codebook {codebook} has {tokens[codebook, frame]} "
            f"at frame {frame}, and tokens run from 0 to {settings.audio_mask_id - 1}"
        )
    return tokens.astype(np.int64)


def _whole_numbers(codebooks: Any) -> NDArray[Any]:
    complaint = RowError("bad audio_tokens: every token must be a whole number")
    try:
        tokens = np.stack([np.asarray(codebook) for codebook in codebooks])
    except (ValueError, TypeError):  # lists in place of some tokens
        raise complaint from None
    if tokens.ndim != 2 or tokens.dtype.kind not in "iuf" or (tokens != np.floor(tokens)).any():
        raise complaint
    return tokens


def _start_index(cell: Any, frames: int) -> int:
    # CSV gives text, and pandas makes floats of a column of integers that has nulls.
    index = cell.item() if getattr(cell, "ndim", None) == 0 else parsed_if_possible(cell)
    if type(index) not in (int, float) or not 0 <= index <= frames or index % 1:
        raise RowError(
            f"bad clean_start_token_idx: expected 0 to {frames}, the number of frames, "
            f"not {cell!r:.60}"
        )
    return int(index)


def _is_list(value: object) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
