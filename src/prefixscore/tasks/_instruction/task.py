"""Instruction rows: how their prompt is built, and the task that makes tensors of them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.chat_task import TOOLS, ChatTask
from prefixscore._table.column_names import find_column
from prefixscore._table.task import Prepared, Result, Row
from prefixscore._text import rule
from prefixscore._text.conversation import Conversation, render_conversation
from prefixscore._text.messages import holds_messages
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore._text.template import Template
from prefixscore.tasks._instruction.sample import (
    InstructionSample,
    Response,
    cut_to_length,
    default_prompt,
)

_CONVERSATIONS = ("messages", "conversations")
_INPUT = "input"


@dataclass(frozen=True, kw_only=True)
class InstructionTask(ChatTask[Prepared]):
    """What the labels and the loss share, so that they cannot disagree."""

    instruction_column: str = option("instruction", help="The column that holds the instruction.")
    response_column: str | None = option(
        None, help="The column that holds the response. Default: response, else output."
    )
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    chat: bool = option(False, help="Put the prompt through the tokenizer's chat template.")
    append_eos: bool = option(False, help="End the response with EOS, or with --chat its turn.")
    messages_column: str | None = option(
        None, help="Whole conversations. Default with no instruction: messages or conversations."
    )
    turns: Literal["all", "last"] | None = option(
        None, help="Which of a conversation's replies are labelled. Default: all."
    )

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
        if self.messages_column:
            return [(self.messages_column,)]
        needed = [*((name,) for name in self._prompt_columns), self._response_columns]
        return needed if self._template else [(*names, *_CONVERSATIONS) for names in needed]

    def optional_columns(self) -> list[str]:
        return [_INPUT, TOOLS] if self.chat or not self._template else [_INPUT]

    def prompt_columns(self) -> list[str]:
        return (
            [TOOLS, self.messages_column]
            if self.messages_column
            else [*self._prompt_columns, _INPUT]
        )

    def for_columns(self, names: Collection[str]) -> Self:
        if self.messages_column or self._template:
            return self._with_flags_checked()
        if not find_column(self.instruction_column, names):
            found = (name for name in _CONVERSATIONS if find_column(name, names))
            return replace(self, messages_column=next(found, None))
        if not any(find_column(name, names) for name in self._response_columns):
            wanted = " or ".join(map(repr, self._response_columns))
            raise UsageError(
                f"the input has an instruction, but no column {wanted}; "
                "--messages-column names whole conversations"
            )
        return self._with_flags_checked()

    def _check_tokenizer(self, model: Model) -> None:
        tokenizer = model.tokenizer.hf
        if self.chat or self.messages_column:
            self._check_template(model, "--chat" if self.chat else "a conversation")
        elif self.append_eos and tokenizer.eos_token_id is None:
            name = tokenizer.name_or_path or "the tokenizer"
            raise UsageError(f"--append-eos needs an EOS token, and {name} has none")

    def _with_flags_checked(self) -> Self:
        """Whether an input holds conversations is known only once its columns are."""
        if not (self.chat or self.messages_column) and (flags := self._chat_flags("turns")):
            raise UsageError(f"{flags[0]} needs --chat, or an input of conversations")
        return self

    def _conversation(self, model: Model, row: Row) -> Conversation:
        if not holds_messages(cell := row[self.messages_column or ""]):
            raise RowError(f"bad messages: {self.messages_column!r} holds no list of messages")
        chat = self._chat(model)
        return render_conversation(chat, chat.messages(cell), row.get(TOOLS))

    def _texts(self, model: Model, row: Row, *, with_prompt: bool = True) -> TextRow:
        (prompt, warnings), response = self._prompt(row), self._response(row)
        if self.chat:
            slot = self._chat(model).slot(prompt, row.get(TOOLS))
            prompt, warnings = slot.prompt, [*warnings, *slot.warnings]
            if self.append_eos and response and not response.endswith(slot.end):
                response += slot.end
        return TextRow(str(prompt) if with_prompt else "", (response,), tuple(warnings))

    def _responses(
        self, model: Model, rows: Iterable[EncodedRow | RowError]
    ) -> Iterator[Response | RowError]:
        eos = model.tokenizer.hf.eos_token_id if self.append_eos else None
        with suppress(RowError):  # every row then has this error
            if self.chat and self._chat(model).slot("Hello").end:
                eos = None
        for row in rows:
            if not isinstance(row, RowError):
                yield Response.of_one_turn(row, eos)
            elif str(row).startswith("empty candidates"):
                yield RowError("empty response: it has no tokens")
            else:
                yield row

    def _response(self, row: Row) -> str:
        cells = [row[name] for name in self._response_columns if row.get(name) is not None]
        cell = next((cell for cell in cells if not is_absent(cell)), cells[0] if cells else None)
        return as_text(cell, "response")

    def _prompt(self, row: Row) -> tuple[object, list[str]]:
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
        if self.chat and (isinstance(cell, list) or holds_messages(cell)):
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
        self._check_tokenizer(model)

    def load(self, model: Model) -> None:
        _ = model.tokenizer

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[InstructionSample | RowError]:
        tokenizer, length = model.tokenizer, self.max_length

        def of_conversation(row: Row) -> Response:
            whole = self._conversation(model, row)
            found = tokenizer.excess(whole.text, length)
            start = replace(whole, text=whole.text[: found[0]]) if found else whole
            response = Response.of_conversation(tokenizer, start, last=self.turns == "last")
            return replace(
                response, row=replace(response.row, dropped=len(whole.text) - len(start.text))
            )

        def bounded(row: Row) -> TextRow:
            texts = self._texts(model, row)
            if found := tokenizer.excess(texts.prompt, length):
                counts = f"over {found[1]} tokens, and --max-length is {length}"
                raise RowError(f"no labels: the prompt has {counts}")
            if found := tokenizer.excess(response := texts.candidates[0], length):
                kept = response[: found[0]]
                return replace(texts, candidates=(kept,), dropped=len(response) - len(kept))
            return texts

        if self.messages_column:
            responses = each(of_conversation, rows)
        else:
            responses = self._responses(model, rule.encode_rows(tokenizer, each(bounded, rows)))
        return each(lambda response: cut_to_length(tokenizer, response, length), responses)

    def run(self, model: Model, rows: Sequence[InstructionSample]) -> list[Result]:
        return [{**sample.padded(), "warnings": sample.warnings} for sample in rows]
