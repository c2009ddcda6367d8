"""Instruction rows: how their prompt is built, and the task that makes tensors of them."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from os.path import commonprefix
from typing import Literal, Self

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.chat_task import ChatTask
from prefixscore._table.column_names import find_column
from prefixscore._table.dialogue import (
    BACKGROUND,
    CONVERSATIONS,
    INPUT,
    MEDIA,
    Background,
    filled,
    input_of,
    user_message,
    with_images,
)
from prefixscore._table.task import Prepared, Result, Row
from prefixscore._text import rule
from prefixscore._text.chat import Chat
from prefixscore._text.conversation import Conversation, render_conversation
from prefixscore._text.messages import Message, holds_messages, parse_messages, text_of
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore._text.template import Template
from prefixscore.tasks._instruction.sample import InstructionSample, Response, cut_to_length

_EMPTY_RESPONSE = "empty response: it has no tokens"


@dataclass(frozen=True, kw_only=True)
class InstructionTask(ChatTask[Prepared]):
    """What the labels and the loss share, so that they cannot disagree."""

    instruction_column: str = option("instruction", help="The column that holds the instruction.")
    response_column: str | None = option(
        None, help="The column that holds the response. Default: response, else output."
    )
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    chat: bool = option(False, help="Put the prompt through the tokenizer's chat template.")
    append_eos: bool = option(False, help="End the response with EOS, or in a chat its turn.")
    messages_column: str | None = option(
        None, help="Whole conversations. Default with no instruction: messages or conversations."
    )
    turns: Literal["all", "last"] | None = option(
        None, help="The replies to label. Default: all of a conversation's, else the last."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.required_columns()  # parses the template

    @cached_property
    def _template(self) -> Template | None:
        return (
            None
            if self.template is None
            else Template(self.template, may_be_fixed=bool(self._shown_columns))
        )

    @property
    def _prompt_columns(self) -> list[str]:
        return self._template.columns if self._template else [self.instruction_column]

    @property
    def _response_columns(self) -> tuple[str, ...]:
        return (self.response_column,) if self.response_column else ("response", "output")

    @cached_property
    def _placed(self) -> tuple[str, ...]:
        """The columns that the options use. One named input or system then has no other meaning."""
        if self.messages_column:
            return (self.messages_column,)
        return *self._prompt_columns, *self._response_columns

    @property
    def _shown_columns(self) -> Sequence[str]:
        """Those with images, which only the loss reads."""
        return getattr(self, "image_column", None) or ()

    @property
    def _is_chat(self) -> bool:
        return self.chat or bool(self.messages_column)

    @property
    def _ends_turn(self) -> bool:
        """Whether a chat's last reply keeps its end of turn."""
        return True

    def required_columns(self) -> list[tuple[str, ...]]:
        if self.messages_column:
            return [(self.messages_column,)]
        needed = [*((name,) for name in self._prompt_columns), self._response_columns]
        return needed if self._template else [(*names, *CONVERSATIONS) for names in needed]

    def optional_columns(self) -> list[str]:
        return [INPUT, *BACKGROUND, *MEDIA]

    def prompt_columns(self) -> list[str]:
        own = [self.messages_column] if self.messages_column else [*self._prompt_columns, INPUT]
        return list(dict.fromkeys([*(name for name in BACKGROUND if name not in own), *own]))

    def for_columns(self, names: Collection[str]) -> Self:
        if self.messages_column or self._template:
            return self._with_flags_checked()
        if not find_column(self.instruction_column, names):
            found = (name for name in CONVERSATIONS if find_column(name, names))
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
        if self._is_chat:
            self._check_template(model, "--chat" if self.chat else "a conversation")
        elif self.append_eos and tokenizer.eos_token_id is None:
            name = tokenizer.name_or_path or "the tokenizer"
            raise UsageError(f"--append-eos needs an EOS token, and {name} has none")

    def _with_flags_checked(self) -> Self:
        """Whether an input holds conversations is known only once its columns are."""
        if not self._is_chat and (flags := self._chat_flags("turns")):
            raise UsageError(f"{flags[0]} needs --chat, or an input of conversations")
        return self

    def _conversation(self, chat: Chat, row: Row, marks: Sequence[str] = ()) -> Conversation:
        """The row as a chat, with the spans of only those replies that are labelled."""
        background, begun = Background.of(row, [*self._placed, *self._shown_columns]), ""
        if not self.messages_column:
            own, warnings = self._request(row)
            if own[-1]["role"] == "assistant":  # the response continues it
                begun = text_of(own.pop())
            own.append({"role": "assistant", "content": begun + self._response(row)})
        elif holds_messages(cell := row[self.messages_column]):
            own, warnings = parse_messages(cell), []
        else:
            raise RowError(f"bad messages: {self.messages_column!r} holds no list of messages")
        messages = chat.messages(with_images(background.before(own), marks))
        whole = render_conversation(chat, messages, background.tools)

        turns = self.turns or ("all" if self.messages_column else "last")
        numbers = [n for n in whole.replies if messages[n].get("weight") != 0]
        spans = {n: whole.replies[n] for n in numbers[-1 if turns == "last" else 0 :]}
        if begun:
            start, end = spans[numbers[-1]]
            forms = ([whole.text[start:], text] for text in (begun, begun.lstrip()))
            spans[numbers[-1]] = start + max(len(commonprefix(form)) for form in forms), end
        text = whole.text if self._ends_turn else whole.text.removesuffix(chat.end_of_last_turn)
        doubts = *warnings, *whole.warnings, *background.unused(own)
        return Conversation(text, spans, doubts, whole.pictures)

    def _labelled(self, model: Model, whole: Conversation) -> Response:
        return Response.of_conversation(model.tokenizer, whole).ending_in(self._eos(model))

    def _eos(self, model: Model) -> int | None:
        """The token to append. A chat needs it only if its template leaves a reply open."""
        is_ended = self.append_eos and self._is_chat and self._chat(model).end_of_last_turn
        return model.tokenizer.hf.eos_token_id if self.append_eos and not is_ended else None

    def _request(self, row: Row) -> tuple[list[Message], list[str]]:
        """An instruction as messages, and the row's warnings."""
        cell = self._filled_in(row) if self._template else row.get(self.instruction_column)
        if self._template or isinstance(cell, list) or holds_messages(cell):
            return parse_messages(cell), self._left_out(row, [INPUT])
        instruction, warnings = self._instruction(row)
        return [user_message(instruction, input_of(row, self._placed))], warnings

    def _texts(self, model: Model, row: Row) -> TextRow:
        """A row that is no chat."""
        if self._template:
            prompt = self._filled_in(row)
            warnings = self._left_out(row, [INPUT, *BACKGROUND, *MEDIA])
        else:
            instruction, warnings = self._instruction(row)
            end = model.tokenizer.hf.eos_token if self.append_eos else ""
            background = Background.of(row, self._placed)
            prompt = background.alpaca_prompt(instruction, input_of(row, self._placed), end)
        return TextRow(prompt, (self._response(row),), tuple(warnings))

    def _responses(
        self, model: Model, rows: Iterable[EncodedRow | RowError]
    ) -> Iterator[Response | RowError]:
        def named(row: EncodedRow | RowError) -> EncodedRow | RowError:
            is_empty = isinstance(row, RowError) and str(row).startswith("empty candidates")
            return RowError(_EMPTY_RESPONSE) if is_empty else row

        responses = each(Response.of_one_turn, map(named, rows))
        return each(lambda response: response.ending_in(self._eos(model)), responses)

    def _response(self, row: Row) -> str:
        cells = [row[name] for name in self._response_columns if row.get(name) is not None]
        cell = next((cell for cell in cells if not is_absent(cell)), cells[0] if cells else None)
        if not (text := as_text(cell, "response")):
            raise RowError(_EMPTY_RESPONSE)
        return text

    def _instruction(self, row: Row) -> tuple[str, list[str]]:
        text = as_text(row.get(self.instruction_column), "instruction")
        return text, ["blank instruction"] if is_absent(text) else []

    def _filled_in(self, row: Row) -> str:
        assert self._template
        if len(self._prompt_columns) > 1:  # Alpaca rows often leave these out
            row = {**row, **{name: "" for name in (INPUT, *BACKGROUND) if row.get(name) is None}}
        return self._template.render(row)

    def _left_out(self, row: Row, names: list[str]) -> list[str]:
        unused = filled(row, names, self._placed)
        return [f"{name} not used: the prompt has no place for it" for name in unused]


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

        def too_long(tokens: int) -> RowError:
            counts = f"over {tokens} tokens, and --max-length is {length}"
            return RowError(f"no labels: the prompt has {counts}")

        def of_conversation(row: Row) -> Response:
            whole = self._conversation(self._chat(model), row)
            found = tokenizer.excess(whole.text, length)
            if found and min(whole.replies.values(), default=(0, 0))[0] >= found[0]:
                raise too_long(found[1])
            start = replace(whole, text=whole.text[: found[0]]) if found else whole
            response = self._labelled(model, start)
            return replace(
                response, row=replace(response.row, dropped=len(whole.text) - len(start.text))
            )

        def bounded(row: Row) -> TextRow:
            texts = self._texts(model, row)
            if found := tokenizer.excess(texts.prompt, length):
                raise too_long(found[1])
            if found := tokenizer.excess(response := texts.candidates[0], length):
                kept = response[: found[0]]
                return replace(texts, candidates=(kept,), dropped=len(response) - len(kept))
            return texts

        if self._is_chat:
            responses = each(of_conversation, rows)
        else:
            responses = self._responses(model, rule.encode_rows(tokenizer, each(bounded, rows)))
        return each(lambda response: cut_to_length(tokenizer, response, length), responses)

    def run(self, model: Model, rows: Sequence[InstructionSample]) -> list[Result]:
        return [{**sample.padded(), "warnings": sample.warnings} for sample in rows]
