"""Which tokens are the assistant's. The labels and the loss both come from a `Response`."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.pictures import numbered
from prefixscore._engine.trie.ragged import Indices, Ragged, Tokens
from prefixscore._errors import RowError
from prefixscore._table.cells import IGNORED
from prefixscore._text.conversation import Conversation
from prefixscore._text.rule import EncodedRow
from prefixscore._text.tokenizer import Tokenizer, check_unicode


@dataclass(frozen=True, slots=True)
class Response:
    row: EncodedRow
    """Its one branch runs from the first labelled token to the end."""
    turns: Indices
    """For each token of that branch, the number of its turn, or -1 if it has no label."""

    @staticmethod
    def of_one_turn(row: EncodedRow) -> "Response":
        return Response(row, np.zeros(row.fan.branches.longest, np.int64))

    @staticmethod
    def of_conversation(tokenizer: Tokenizer, whole: Conversation) -> "Response":
        check_unicode(whole.text)
        encoded = tokenizer.hf(
            whole.text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
        tokens = tokenizer.with_bos(np.array(encoded["input_ids"], np.int32))
        turns = np.full(len(tokens), -1)
        for turn, (start, end) in enumerate(whole.replies.values()):
            if len(inside := np.flatnonzero((ends > start) & (starts < end))):
                turns[len(tokens) - len(starts) :][inside[0] : inside[-1] + 1] = turn
        if not len(labelled := np.flatnonzero(turns >= 0)):
            raise RowError("no labels: the conversation has no reply by the assistant")
        if not (first := labelled[0]):
            raise RowError("no context: the assistant's reply starts the text")
        if whole.pictures and (tokens := numbered(tokens, whole.pictures))[-1] < 0:
            raise RowError("bad messages: an image ends the conversation")
        fan = Fan.of_path(tokens, first, whole.pictures)
        row = EncodedRow(fan, np.zeros(1, np.int64), (), whole.warnings)
        return Response(row, turns[first:])

    def ending_in(self, eos: int | None) -> "Response":
        fan = self.row.fan
        if eos is None or self.turns[-1] < 0 or fan.branches.values[-1] == eos:
            return self
        fan = replace(fan, branches=Ragged.of([np.append(fan.branches.values, eos)]))
        return Response(replace(self.row, fan=fan), np.append(self.turns, self.turns[-1]))


@dataclass(frozen=True, slots=True)
class InstructionSample:
    """A sample's tokens, before padding to `size`."""

    tokens: Tokens
    labelled: NDArray[np.bool_]
    size: int
    pad_token: int
    warnings: tuple[str, ...]

    def padded(self) -> dict[str, NDArray[np.int64]]:
        # By position, never by id: the pad token may be the EOS that ends the response.
        padding = 0, self.size - len(self.tokens)
        ids = np.pad(self.tokens.astype(np.int64), padding, constant_values=self.pad_token)
        return {
            "input_ids": ids,
            "attention_mask": np.pad(np.ones(len(self.tokens), np.int64), padding),
            "labels": np.where(np.pad(self.labelled, padding), ids, IGNORED),
        }


def cut_to_length(tokenizer: Tokenizer, response: Response, length: int) -> InstructionSample:
    row = response.row
    [path], start, warnings = row.fan.paths(), len(row.fan.stem), row.warnings
    if start >= length:
        raise RowError(f"no labels: the prompt has {start} tokens, and --max-length is {length}")
    labelled = np.pad(response.turns >= 0, (start, 0))
    if lost := labelled[length:].sum():
        counts = f"{lost} of its {labelled.sum()} tokens"
        counts += f", and {row.dropped} more characters," * bool(row.dropped)
        warnings = (*warnings, f"response cut: {counts} lie beyond --max-length {length}")
    pads = (tokenizer.hf.pad_token_id, tokenizer.hf.eos_token_id)
    pad_token = next((token for token in pads if token is not None), 0)
    return InstructionSample(path[:length], labelled[:length], length, pad_token, warnings)
