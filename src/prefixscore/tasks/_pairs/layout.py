"""A pair's prompt and replies, in the layouts of TRL, Alpaca, ShareGPT and Orca."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from os.path import commonprefix

from prefixscore._errors import RowError
from prefixscore._images.files import ImageFile
from prefixscore._table.cells import as_text
from prefixscore._table.dialogue import (
    BACKGROUND,
    CONVERSATIONS,
    INPUT,
    INSTRUCTION,
    SYSTEM,
    Background,
    filled,
    input_of,
    user_message,
    with_images,
)
from prefixscore._table.image_task import Marked
from prefixscore._text.chat import Chat
from prefixscore._text.conversation import render_conversation
from prefixscore._text.messages import (
    Message,
    holds_messages,
    lone_message,
    parse_messages,
    text_of,
)
from prefixscore._text.rule import TextRow

SIDES = ("chosen", "rejected")
_INSTRUCTIONS = (INSTRUCTION, "question", INPUT)
PROMPTS = ("prompt", *CONVERSATIONS, *_INSTRUCTIONS)
"""The columns that may hold the prompt."""

Cell = str | list[Message]


@dataclass(frozen=True, slots=True)
class Preference:
    prompt: Cell | None
    """None if it is the start that the two sides have in common."""
    sides: list[Cell]
    background: Background
    background_columns: list[str]
    is_instruction: bool = False
    """Whether the prompt is a bare request, which needs a template around it."""
    context: str | None = None
    """The input that goes with an instruction."""
    marks: Sequence[str] = ()
    """Of the images that have no place in its messages yet."""
    images: Sequence[ImageFile] = ()

    @staticmethod
    def of(
        marked: Marked,
        prompt_column: str | None,
        side_columns: Sequence[str],
        image_columns: Sequence[str],
    ) -> "Preference":
        row, marks, images = marked
        sides = [_cell(row[name], side) for name, side in zip(side_columns, SIDES, strict=True)]
        placed = [*side_columns, prompt_column or "", *image_columns]
        found = Preference(
            None,
            sides,
            Background.of(row, placed),
            filled(row, BACKGROUND, placed),
            marks=marks,
            images=images,
        )
        names = filled(row, [prompt_column] if prompt_column else PROMPTS, side_columns)
        if not names or all(map(_holds_prompt, sides)):
            return found
        name, *others = names
        prompt = _cell(row[name], name)
        instructions = [INSTRUCTION] if prompt_column else _INSTRUCTIONS
        if name in instructions and isinstance(prompt, str):
            found = replace(found, is_instruction=True, context=input_of(row, [*placed, name]))
            others = [other for other in others if other != INPUT]
        for other in others:
            if not all(any(text in own for own in _asked(prompt)) for text in _asked(row[other])):
                raise RowError(
                    f"two prompts: {name!r} and {other!r} differ; --prompt-column names the one"
                )
        return replace(found, prompt=prompt)

    @property
    def has_messages(self) -> bool:
        return any(isinstance(cell, list) for cell in (self.prompt, *self.sides))

    def as_text(self, end: str) -> TextRow:
        """For a pair with no messages. `end` closes each reply that lacks it."""
        replies, doubts = list(map(str, self.sides)), tuple[str, ...]()
        if self.prompt is None:
            prompt = commonprefix(replies).removesuffix(" ")  # the space belongs to the next word
            replies = [reply[len(prompt) :] for reply in replies]
            doubts = ("no prompt: the row has none, and the two replies share no start",)
        else:
            prompt = str(self.prompt)
        if self.is_instruction:
            prompt = self.background.alpaca_prompt(prompt, self.context, end)
        elif lost := [n for n in self.background_columns if not self._is_written_in(n, prompt)]:
            raise RowError(f"not a chat: the row's {lost[0]} needs --chat")
        ended = (
            r if str(s).endswith(end) else r + end for r, s in zip(replies, self.sides, strict=True)
        )
        return TextRow(prompt, tuple(ended), () if prompt else doubts)

    def as_chat(self, chat: Chat, *, end_turn: bool) -> TextRow:
        own, tools = list(map(self._conversation, self.sides)), self.background.tools
        talks = [
            chat.messages(with_images(self.background.before(talk), self.marks)) for talk in own
        ]
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(*talks, strict=False))
        first = min(len(list(alike)), *(len(talk) - 1 for talk in talks))
        if not first or any(talk[first]["role"] != "assistant" for talk in talks):
            raise RowError(
                "bad pair: the two must share a prompt, and part at an assistant's reply"
            )
        pictures = chat.pictures(talks[0][:first])
        if any(len(chat.pictures(talk)) > len(pictures) for talk in talks):
            raise RowError("bad pair: an image comes after the place where the two part")
        wholes = [render_conversation(chat, talk, tools) for talk in talks]
        start = commonprefix([whole.text[: whole.replies[first][0]] for whole in wholes])
        end = "" if end_turn else chat.end_of_last_turn
        replies = tuple(whole.text[len(start) :].removesuffix(end) for whole in wholes)
        warnings = *chat.unused(tools), *self.background.unused(own[0])
        return TextRow(start, replies, warnings, pictures=pictures)

    def _conversation(self, side: Cell) -> list[Message]:
        own = [{"role": "assistant", "content": side}] if isinstance(side, str) else side
        if self.prompt is None or _holds_prompt(side):
            return own
        if isinstance(self.prompt, str):
            return [user_message(self.prompt, self.context), *own]
        return [*self.prompt, *own]

    def _is_written_in(self, column: str, prompt: str) -> bool:
        """Some datasets keep the system text beside a prompt that was formatted with it."""
        return column == SYSTEM and str(self.background.system) in prompt


def _cell(value: object, name: str) -> Cell:
    if message := lone_message(value):
        return [message]
    return parse_messages(value) if holds_messages(value) else as_text(value, name)


def _holds_prompt(side: Cell) -> bool:
    return isinstance(side, list) and side[0]["role"] != "assistant"


def _asked(cell: object) -> list[str]:
    """What a prompt says, apart from the assistant's turns."""
    if holds_messages(cell):
        return [text_of(m).strip() for m in parse_messages(cell) if m["role"] != "assistant"]
    return [str(cell).strip()]
