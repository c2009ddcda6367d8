"""A whole conversation as its chat template renders it, and where the assistant speaks in it.

A template may rewrite earlier turns, so a shorter conversation need not be a prefix of a longer
one. Each reply is therefore found in the whole text, by a marker at its end.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from os.path import commonprefix

from prefixscore._errors import RowError
from prefixscore._text.chat import MARKER, Chat
from prefixscore._text.messages import Message, text_of

_MARKED = re.compile(MARKER.format(r"(\d+)"))


@dataclass(frozen=True, slots=True)
class Conversation:
    text: str
    replies: dict[int, tuple[int, int]]
    """By the number of each assistant's message, the span of its content and its end of turn."""


def render_conversation(chat: Chat, messages: Sequence[Message], tools: object) -> Conversation:
    render = chat.renderer(messages, tools)
    spoken = [number for number, m in enumerate(messages) if m["role"] == "assistant"]
    marked = [_marked(m, number) if number in spoken else m for number, m in enumerate(messages)]
    text, pieces = render(messages), _MARKED.split(render(marked))
    if "".join(pieces[::2]) != text:
        raise RowError("chat template failed: it rewrites a reply beyond recognition")
    ends = {int(pieces[i]): sum(map(len, pieces[:i:2])) for i in range(1, len(pieces), 2)}

    replies = {}
    for number in spoken:
        content, end = text_of(messages[number]).rstrip(), ends.get(number, 0)
        if kept := next((c for c in (content, content.lstrip()) if text.endswith(c, 0, end)), None):
            start = end - len(kept)
        else:  # its thoughts were moved or dropped, or it only calls a tool
            blank = {"role": "assistant", "content": MARKER.format(number)}
            skeleton = render([*messages[:number], blank, *messages[number + 1 :]])
            start = len(commonprefix([text, skeleton.partition(blank["content"])[0]]))
            end = max(start, end)
        if number == len(messages) - 1:
            end = len(text)
        elif (found := text.find(chat.end_of_earlier_turn, end)) >= 0:
            end = found + len(chat.end_of_earlier_turn)
        replies[number] = start, end
    return Conversation(text, replies)


def _marked(message: Message, number: int) -> Message:
    # Before any trailing space, which the template may trim.
    content = text_of(message)
    if not (kept := content.rstrip()):
        return message
    return message | {"content": kept + MARKER.format(number) + content[len(kept) :]}
