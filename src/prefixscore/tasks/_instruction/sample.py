"""Which tokens are a response's. The labels and the loss both come from `encode_responses`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.paths import Fan
from prefixscore._engine.ragged import Ragged, Tokens
from prefixscore._errors import RowError
from prefixscore._table.cells import IGNORED
from prefixscore._text import rule
from prefixscore._text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class InstructionSample:
    """A prompt and its response, which begins at `start`, before padding to `size` tokens."""

    tokens: Tokens
    start: int
    size: int
    pad_token: int
    warnings: tuple[str, ...]

    def padded(self) -> dict[str, NDArray[np.int64]]:
        # By position, never by id: the pad token may be the EOS that ends the response.
        positions = np.arange(self.size)
        real = positions < len(self.tokens)
        ids = np.full(self.size, self.pad_token, np.int64)
        ids[real] = self.tokens
        return {
            "input_ids": ids,
            "attention_mask": real.astype(np.int64),
            "labels": np.where(real & (positions >= self.start), ids, IGNORED),
        }


def default_prompt(instruction: str, context: str | None) -> str:
    middle = "" if context is None else f"### Input:\n{context}\n\n"
    return f"### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def encode_responses(
    tokenizer: Tokenizer, rows: Iterable[rule.TextRow | RowError], *, append_eos: bool
) -> Iterator[rule.EncodedRow | RowError]:
    """The scoring rule, with each row's response as its only candidate."""
    eos = tokenizer.hf.eos_token_id
    for row in rule.encode_rows(tokenizer, rows):
        if isinstance(row, RowError):
            empty = str(row).startswith("empty candidates")
            yield RowError("empty response: it has no tokens") if empty else row
        elif append_eos and (response := row.fan.branches.values)[-1] != eos:
            yield replace(row, fan=Fan(row.fan.stem, Ragged.of([np.append(response, eos)])))
        else:
            yield row


def cut_to_length(tokenizer: Tokenizer, row: rule.EncodedRow, length: int) -> InstructionSample:
    [path], start, warnings = row.fan.paths(), len(row.fan.stem), row.warnings
    if start >= length:
        raise RowError(f"no labels: the prompt has {start} tokens, and --max-length is {length}")
    if len(path) > length:
        counts = f"{len(path) - length} of its {len(path) - start} tokens"
        warnings = (*warnings, f"response cut: {counts} lie beyond --max-length {length}")
    pads = (tokenizer.hf.pad_token_id, tokenizer.hf.eos_token_id)
    pad_token = next((token for token in pads if token is not None), 0)
    return InstructionSample(path[:length], start, length, pad_token, warnings)
