"""A whole conversation as its chat template renders it, and where the assistant speaks in it.

A template may rewrite earlier turns, so a shorter conversation need not be a prefix of a longer
one. Each reply is therefore found in the whole text, by a marker at its end.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from os.path import commonprefix

from prefixscore._engine.trie.pictures import Picture
from prefixscore._errors import RowError
from prefixscore._text.chat import MARKER, Chat
from prefixscore._text.messages import Message, text_of

_MARKED = re.compile(MARKER.format(r"(\d+)"))
_BESIDE_CONTENT = ("tool_calls", "reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True, slots=True)
class Conversation:
    text: str
    replies: dict[int, tuple[int, int]]
    """By the number of each assistant's message, the span of what it says and its end of turn."""
    warnings: tuple[str, ...] = ()
    pictures: Sequence[Picture] = ()

    def from_character(self, start: int) -> "Conversation":
        spans = {number: (a - start, b - start) for number, (a, b) in self.replies.items()}
        return Conversation(self.text[start:], spans, self.warnings)


def render_conversation(chat: Chat, messages: Sequence[Message], tools: object) -> Conversation:
    render = chat.renderer(messages, tools)
    spoken = [number for number, m in enumerate(messages) if m["role"] == "assistant"]
    marked = [_marked(m, number) if number in spoken else m for number, m in enumerate(messages)]
    text, pieces = render(messages), _MARKED.split(render(marked))
    if "".join(pieces[::2]) != text:
        raise RowError("chat template failed: it rewrites a reply beyond recognition")
    ends = dict(zip(map(int, pieces[1::2]), accumulate(map(len, pieces[::2])), strict=False))

    replies = {}
    for number in spoken:
        content, end = text_of(messages[number]).rstrip(), ends.get(number, 0)
        kept = next((c for c in (content, content.lstrip()) if text.endswith(c, 0, end)), "")
        start = end - len(kept) if kept else len(text)
        # Its thoughts may have been moved or dropped, and thoughts or calls may precede its text.
        if not kept or any(map(messages[number].get, _BESIDE_CONTENT)):
            blank = {"role": "assistant", "content": MARKER.format(number)}
            skeleton = render([*messages[:number], blank, *messages[number + 1 :]])
            start = len(commonprefix([text[:start], skeleton.partition(blank["content"])[0]]))
            end = max(start, end)
        if number == len(messages) - 1:
            end = len(text)
        elif (found := text.find(chat.end_of_earlier_turn, end)) >= 0:
            end = found + len(chat.end_of_earlier_turn)
        replies[number] = start, end
    return Conversation(text, replies, chat.unused(tools), chat.pictures(messages))


def _marked(message: Message, number: int) -> Message:
    # Before any trailing space, which the template may trim.
    content = text_of(message)
    if not (kept := content.rstrip()):
        return message
    return message | {"content": kept + MARKER.format(number) + content[len(kept) :]}
