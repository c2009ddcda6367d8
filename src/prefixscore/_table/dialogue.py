"""The columns around a prompt in Alpaca's and ShareGPT's layouts, as LlamaFactory means them.

Every task that takes such rows reads them here.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from prefixscore._errors import RowError
from prefixscore._images.cells import with_marks_first
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.task import Row
from prefixscore._text.messages import Message, holds_messages, parse_messages, text_of
from prefixscore._text.nested import parse_nested

INSTRUCTION, INPUT, SYSTEM, HISTORY = "instruction", "input", "system", "history"
CONVERSATIONS = ("messages", "conversations")
BACKGROUND = (TOOLS, SYSTEM, HISTORY)
"""What comes before a row's prompt, in that order."""
MEDIA = ("images", "videos", "audios")
_TAG = "<image>"


@dataclass(frozen=True, slots=True)
class Background:
    system: str | None
    history: list[Message]
    tools: object

    @staticmethod
    def of(row: Row, placed: Collection[str] = ()) -> "Background":
        """The columns that are `placed` have been given another use."""
        if media := filled(row, MEDIA, placed):
            way = (
                "which only --image-column shows"
                if media[0] == "images"
                else "which cannot be scored"
            )
            raise RowError(f"not text: the row has {media[0]}, {way}")
        cells = {name: row[name] for name in filled(row, BACKGROUND, placed)}
        system = as_text(cells[SYSTEM], SYSTEM) if SYSTEM in cells else None
        return Background(system, _history(cells.get(HISTORY, [])), cells.get(TOOLS))

    def before(self, messages: Sequence[Message]) -> list[Message]:
        """The whole conversation. Its own system message takes the place of the column."""
        own = list(messages[:1]) if messages[0]["role"] == "system" else []
        given = [{"role": "system", "content": self.system}] if self.system else []
        return [*(own or given), *self.history, *messages[len(own) :]]

    def unused(self, messages: Sequence[Message]) -> tuple[str, ...]:
        first = messages[0]
        replaced = first["role"] == "system" and self.system not in (None, text_of(first))
        return ("system not used: the conversation has its own system message",) * replaced

    def alpaca_prompt(self, instruction: str, context: str | None, end: str) -> str:
        """The prompt for a model that does not chat. `end` follows each earlier reply."""
        if self.tools:
            raise RowError(f"not a chat: the row's {TOOLS} need --chat")
        forms = {"user": "### Instruction:\n{0}\n\n", "assistant": "### Response:\n{0}{1}\n\n"}
        earlier = (forms.get(m["role"], "{0}\n\n").format(text_of(m), end) for m in self.history)
        start = (f"{self.system}\n\n" if self.system else "") + "".join(earlier)
        middle = f"### Input:\n{context}\n\n" if context else ""
        return f"{start}### Instruction:\n{instruction}\n\n{middle}### Response:\n"


def filled(row: Row, names: Sequence[str], placed: Collection[str] = ()) -> list[str]:
    """Those of the columns that hold something in this row, and are not `placed`."""
    cells = ((name, row.get(name)) for name in names if name not in placed)
    return [name for name, cell in cells if not (is_absent(cell) or cell in ([], (), "[]"))]


def with_images(messages: Sequence[Message], marks: Sequence[str]) -> list[Message]:
    """Each image goes where LlamaFactory's layouts have an `<image>`, or else before the text."""
    asked = [message for message in messages if message["role"] != "assistant"]
    tags = sum(text_of(message).count(_TAG) for message in asked) if marks else 0
    if not tags:
        return with_marks_first(list(messages), marks)
    if tags != len(marks):
        raise RowError(
            f"bad prompt: it has {tags} {_TAG} tags, but the row has {len(marks)} images"
        )
    left = iter(marks)
    return [
        message | {"content": re.sub(_TAG, lambda _: next(left), text_of(message))}
        if message["role"] != "assistant"
        else message
        for message in messages
    ]


def input_of(row: Row, placed: Collection[str] = ()) -> str | None:
    return as_text(row[INPUT], INPUT) if filled(row, [INPUT], placed) else None


def user_message(instruction: str, context: str | None = None) -> Message:
    return {"role": "user", "content": "\n".join(filter(None, [instruction, context]))}


def _history(cell: Any) -> list[Message]:
    if holds_messages(cell):
        return parse_messages(cell)
    turns = parse_nested(cell, "bad history") if isinstance(cell, str) else cell
    if not isinstance(turns, list | tuple) or not all(
        isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns
    ):
        raise RowError("bad history: expected a list of [instruction, response] pairs")
    return [
        {"role": role, "content": as_text(text, HISTORY)}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
