"""Where the assistant's reply goes in a chat template. Every command and route renders here.

A template's generation prompt may open a block of thoughts, or leave a channel unnamed. So a reply
that holds a marker is rendered instead, and the text is cut there:

    <user>Late?</turn><assistant><think></think>  MARKER  </turn>
    the prompt                                            the end of the turn
"""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, partial
from os.path import commonprefix
from string import ascii_letters
from typing import Any

from prefixscore._engine.trie.pictures import Picture
from prefixscore._errors import RowError, reworded
from prefixscore._text.messages import Message, parse_messages, text_of
from prefixscore._text.nested import parse_nested
from prefixscore._text.tool_calls import Call, with_arguments_as, with_fields

MARKER = "prefixscoremarker{}x"
_REPLY = MARKER.format("reply")
_THINKING = "enable_thinking", "thinking", "think", "thinking_mode", "thinking_budget"
_OFF = (False, None, "", "off", "none", "false", "disabled", "no_think", "chat")
_MOST_SHAPES_KEPT, _LONGEST_SHAPE_KEPT = 1024, 256
_MARKED_MESSAGE = re.compile("('text': ')?(" + MARKER.format(r"\d+(?:call\d+)?") + ")")
# transformers lets no function into a template, so this hides the one that reads the clock.
_STOPPED_CLOCK = (
    "{% macro strftime_now(format) %}{% set written = namespace(text=format) %}"
    "{% for directive, value in stopped_clock %}"
    "{% set written.text = written.text.replace(directive, value) %}"
    "{% endfor %}{{ written.text }}{% endmacro %}\n"
)


@dataclass(frozen=True, slots=True)
class Slot:
    """The text around the content of the assistant's reply."""

    prompt: str
    end: str
    warnings: tuple[str, ...] = ()
    pictures: Sequence[Picture] = ()


@dataclass(frozen=True)
class Chat:
    hf: Any
    """A transformers tokenizer."""
    template: str | None = None
    system: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    now: datetime | None = None
    """The time for a template that prints it. By default it reads the clock."""
    _takes_parts: dict[object, bool] = field(default_factory=dict, compare=False)

    def slot(self, prompt: object, tools: object = None) -> Slot:
        """After text or messages. If the last is the assistant's, the reply continues it."""
        messages = self.messages(prompt)
        begun = messages[-1]["role"] == "assistant"
        if begun and messages[-1].get("tool_calls"):
            raise RowError("bad prompt: the last message calls a tool, so no text can continue it")
        reply = messages.pop() if begun else {"role": "assistant", "content": ""}
        marked = [*messages, reply | {"content": text_of(reply) + _REPLY}]
        render = self.renderer(marked, tools)
        before, found, end = render(marked).rpartition(_REPLY)
        if begun and not found:
            raise RowError("chat template failed: it leaves the assistant's message out")
        if not found or (self._asks_for_thinking and not begun):
            before = render(messages, add_generation_prompt=True)
        return Slot(before, end if found else "", self.unused(tools))

    def messages(self, prompt: object) -> list[Message]:
        first = [] if self.system is None else [{"role": "system", "content": self.system}]
        return [*first, *parse_messages(prompt)]

    def pictures(self, messages: Sequence[Message]) -> Sequence[Picture]:
        """The images that are written out in what it renders of these messages."""
        return ()

    def renderer(self, messages: Sequence[Message], tools: object) -> Callable[..., str]:
        """Renders messages with these roles. Raises if the template would lose one of them."""
        tools = _parse_tools(tools)
        return partial(self._render, tools=tools, parts=self._in_parts(messages, tools))

    @cached_property
    def end_of_last_turn(self) -> str:
        return self.slot("Hello").end

    @cached_property
    def end_of_earlier_turn(self) -> str:
        """Some templates end the last reply differently, with the end of the whole text."""
        roles = "user", "assistant", "user"
        talk = [{"role": role, "content": MARKER.format(n)} for n, role in enumerate(roles)]
        last, text = self.end_of_last_turn, self.renderer(talk, None)(talk)
        between = text.partition(MARKER.format(1))[2].partition(MARKER.format(2))[0]
        added = "|".join(map(re.escape, self.hf.get_added_vocab())) or "(?!)"
        if between.startswith(last) or not (own := re.match(rf"\s*(?:{added})\s*", between)):
            return commonprefix([last, between])
        return own[0]

    @cached_property
    def _pastes_arguments(self) -> bool:
        """Whether the template takes a call's arguments as JSON text, and not as an object."""

        def rendered(arguments: object) -> str:
            function = {"name": "call", "arguments": arguments}
            call = {"id": "123456789", "type": "function", "function": function, **function}
            reply = {"role": "assistant", "content": "", "tool_calls": [call]}
            with suppress(RowError):
                return self._apply([{"role": "user", "content": "Hello"}, reply], None)
            return ""

        of_object, text = rendered({_REPLY: 1}), json.dumps({_REPLY: 1})
        return (not of_object or str({_REPLY: 1}) in of_object) and text in rendered(text)

    @cached_property
    def _directives(self) -> list[tuple[str, str]]:
        codes = (f"%{flag}{letter}" for letter in ascii_letters for flag in ("", "-"))
        return [(code, format(self.now, code)) for code in codes]

    @property
    def _asks_for_thinking(self) -> bool:
        return any(self.options.get(key) not in _OFF for key in _THINKING)

    def unused(self, tools: object) -> tuple[str, ...]:
        ignored = _parse_tools(tools) and "tools" not in str(self.template or self.hf.chat_template)
        return ("tools not used: the chat template has no place for them",) if ignored else ()

    def _in_parts(self, messages: Sequence[Message], tools: object) -> bool:
        """Whether the template is to be given lists of parts. It must show every message."""
        given = any(isinstance(message["content"], list) for message in messages)
        shape = given, bool(tools), *((m["role"], len(_calls(m))) for m in messages)
        if (parts := self._takes_parts.get(shape)) is None:
            fault = self._fault(messages, tools, parts=given)
            if fault and self._fault(messages, tools, parts=not given):
                raise RowError(fault)
            parts = given != bool(fault)
            if len(self._takes_parts) < _MOST_SHAPES_KEPT and len(shape) <= _LONGEST_SHAPE_KEPT:
                self._takes_parts[shape] = parts
        return parts

    def _fault(self, messages: Sequence[Message], tools: object, *, parts: bool) -> str | None:
        # Markers stand in for the texts, which a template may trim or escape.
        marked = [_marked(message, number) for number, message in enumerate(messages)]
        try:
            text = self._render(marked, tools, parts=parts)
        except RowError as error:
            return str(error)
        found = _MARKED_MESSAGE.findall(text)
        shown, in_lists = {marker for _, marker in found}, {marker for at, marker in found if at}
        for number, message in enumerate(marked):
            if message["content"] in in_lists:
                fate = "writes a Python list for"
            elif message["content"] not in shown and message["role"] != "assistant":
                fate = "leaves out"
            elif any(call["function"]["name"] not in shown for call in _calls(message)):
                fate = "leaves out a tool call of"
            else:
                continue
            place = number - (self.system is not None)
            which = f"message {place} ({message['role']})" if place >= 0 else "--system"
            return f"message lost: the chat template {fate} {which}"
        return None

    def _render(
        self, messages: Sequence[Message], tools: object, *, parts: bool, **options: Any
    ) -> str:
        def shaped(message: Message) -> Message:
            calls = (with_arguments_as(c, text=self._pastes_arguments) for c in _calls(message))
            own = message["content"]
            texts = [own] if isinstance(own, str) else own
            content = self._parts(texts) if parts else text_of(message)
            return _with_calls(message, calls) | {"content": content}

        return self._apply(list(map(shaped, messages)), tools, **options)

    def _parts(self, texts: Sequence[str]) -> list[dict[str, str]]:
        return [{"type": "text", "text": text} for text in texts]

    def _apply(self, messages: Sequence[Message], tools: object, **options: Any) -> str:
        # A template may raise anything.
        with reworded("chat template failed: ", Exception, to=RowError):
            template = self.hf.get_chat_template(self.template, tools)
            if self.now and "strftime_now" in template:
                template, options["stopped_clock"] = _STOPPED_CLOCK + template, self._directives
            return self.hf.apply_chat_template(
                messages,
                tools=tools,
                chat_template=template,
                tokenize=False,
                **options,
                **self.options,
            )


def _calls(message: Message) -> list[Call]:
    return message.get("tool_calls", [])


def _with_calls(message: Message, calls: Iterable[Call]) -> Message:
    return message | {"tool_calls": list(calls)} if _calls(message) else message


def _marked(message: Message, number: int) -> Message:
    calls = enumerate(_calls(message))
    named = (with_fields(call, name=MARKER.format(f"{number}call{n}")) for n, call in calls)
    return _with_calls(message, named) | {"content": MARKER.format(number)}


def _parse_tools(cell: object) -> object:
    if isinstance(cell, str):
        return parse_nested(cell, "bad tools") or None if cell.strip() else None
    return cell or None
