"""Instruction rows: how their prompt is built, and the task that makes tensors of them."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.task import Prepared, Result, Row, Task
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore._text.template import Template
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks._instruction.sample import (
    InstructionSample,
    cut_to_length,
    default_prompt,
    encode_responses,
)

_INPUT = "input"


@dataclass(frozen=True, kw_only=True)
class InstructionTask(Task[Prepared]):
    """What the labels and the loss share, so that they cannot disagree."""

    instruction_column: str = option("instruction", help="The column that holds the instruction.")
    response_column: str | None = option(
        None, help="The column that holds the response. Default: response, else output."
    )
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    chat: bool = option(False, help="Put the prompt through the tokenizer's chat template.")
    append_eos: bool = option(False, help="End the response with the EOS token.")

    def __post_init__(self) -> None:
        super().__post_init__()
        self.required_columns()  # parses the template

    @cached_property
    def _template(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    @property
    def _prompt_columns(self) -> list[str]:
        return self._template.columns if self._template else [self.instruction_column]

    @property
    def _response_columns(self) -> tuple[str, ...]:
        return (self.response_column,) if self.response_column else ("response", "output")

    def required_columns(self) -> list[tuple[str, ...]]:
        return [*((name,) for name in self._prompt_columns), self._response_columns]

    def optional_columns(self) -> list[str]:
        return [_INPUT]

    def _check_tokenizer(self, tokenizer: Tokenizer) -> None:
        name = tokenizer.hf.name_or_path or "the tokenizer"
        if self.chat and not tokenizer.hf.chat_template:
            raise UsageError(f"--chat needs a chat template, and {name} has none")
        if self.append_eos and tokenizer.hf.eos_token_id is None:
            raise UsageError(f"--append-eos needs an EOS token, and {name} has none")

    def _encode(
        self, tokenizer: Tokenizer, rows: Iterable[Row], *, with_prompt: bool = True
    ) -> Iterator[EncodedRow | RowError]:
        def texts(row: Row) -> TextRow:
            prompt, warnings = self._prompt(row) if with_prompt else ("", [])
            if self.chat and with_prompt:
                prompt = tokenizer.chat_prompt(prompt)
            return TextRow(str(prompt), (self._response(row),), tuple(warnings))

        return encode_responses(tokenizer, each(texts, rows), append_eos=self.append_eos)

    def _response(self, row: Row) -> str:
        cells = [row[name] for name in self._response_columns if row.get(name) is not None]
        cell = next((cell for cell in cells if not is_absent(cell)), cells[0] if cells else None)
        return as_text(cell, "response")

    def _prompt(self, row: Row) -> tuple[str | list[object], list[str]]:
        """The prompt before any chat template, and the row's warnings."""
        # A column named input may itself be the instruction, or be placed by the template.
        placed = _INPUT in (*self._prompt_columns, *self._response_columns)
        has_input = not placed and not is_absent(row.get(_INPUT))
        unused = ["input not used: the prompt has no place for it"] if has_input else []
        if self._template:
            if len(self._prompt_columns) > 1 and row.get(_INPUT) is None:
                row = {**row, _INPUT: ""}  # Alpaca rows that have no input often leave it out
            return self._template.render(row), unused
        cell = row.get(self.instruction_column)
        if self.chat and isinstance(cell, list):
            return cell, unused

        instruction = as_text(cell, "instruction")
        context = as_text(row[_INPUT], _INPUT) if has_input else None
        warnings = ["blank instruction"] if is_absent(instruction) else []
        if self.chat:
            return "\n\n".join(filter(None, [instruction, context])), warnings
        return default_prompt(instruction, context), warnings


@dataclass(frozen=True, kw_only=True)
class InstructionSamplesTask(InstructionTask[InstructionSample]):
    """Adds `input_ids`, `attention_mask` and `labels` to instruction rows. Loads no weights."""

    name = "samples instruction"

    max_length: int = option(512, minimum=2, help="Cut or pad each sample to this many tokens.")

    def result_fields(self) -> list[pa.Field]:
        names = "input_ids", "attention_mask", "labels"
        return [pa.field(name, pa.list_(pa.int64())) for name in names]

    def check(self, model: Model) -> None:
        self._check_tokenizer(model.tokenizer)

    def load(self, model: Model) -> None:
        _ = model.tokenizer

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[InstructionSample | RowError]:
        encoded = self._encode(model.tokenizer, rows)
        return each(lambda row: cut_to_length(model.tokenizer, row, self.max_length), encoded)

    def run(self, model: Model, rows: Sequence[InstructionSample]) -> list[Result]:
        return [{**sample.padded(), "warnings": sample.warnings} for sample in rows]
