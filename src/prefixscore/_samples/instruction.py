"""Which tokens are a response's. The labels and the loss both come from `encode_response`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.paths import Tokens
from prefixscore._errors import RowError
from prefixscore._samples.cells import IGNORED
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


def encode_response(
    tokenizer: Tokenizer, prompt: str, response: str, *, append_eos: bool
) -> rule.EncodedRow:
    """The scoring rule, with the response as the only candidate."""
    try:
        row = rule.encode_text(tokenizer, prompt, [response])
    except RowError as error:
        if str(error).startswith("empty candidates"):
            raise RowError("empty response: it has no tokens") from None
        raise
    [path], eos = row.paths, tokenizer.hf.eos_token_id
    if append_eos and path[-1] != eos:
        return replace(row, paths=[np.concatenate([path, [eos]], dtype=np.int32)])
    return row


def cut_to_length(tokenizer: Tokenizer, row: rule.EncodedRow, length: int) -> InstructionSample:
    [path], [start], warnings = row.paths, row.starts, row.warnings
    if start >= length:
        raise RowError(f"no labels: the prompt has {start} tokens, and --max-length is {length}")
    if len(path) > length:
        counts = f"{len(path) - length} of its {len(path) - start} tokens"
        warnings = (*warnings, f"response cut: {counts} lie beyond --max-length {length}")
    pads = (tokenizer.hf.pad_token_id, tokenizer.hf.eos_token_id)
    pad_token = next((token for token in pads if token is not None), 0)
    return InstructionSample(path[:length], start, length, pad_token, warnings)
