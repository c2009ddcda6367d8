"""The images of one row, in the forms that datasets and clients hold them in."""

import base64
import binascii
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from prefixscore._errors import RowError
from prefixscore._images.files import ImageFile
from prefixscore._text.messages import holds_messages, parse_messages
from prefixscore._text.nested import parse_nested, parsed_if_possible

_IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCES = ("bytes", "image", "image_url", "url", "base64", "path")
_WRITTEN_OUT = re.compile(r"""\s*(\[\s*[\]"'{]|\[b["']|\{\s*["']|b["'])""")
_DATA_URL = re.compile(r"\s*data:[^,]*;base64,", re.IGNORECASE)
_WEB = re.compile(r"\s*(https?|ftps?)://", re.IGNORECASE)


@dataclass
class RowImages:
    """Gathers them. Each is put into the row's text as its mark, so that text stays text."""

    max_images: int
    max_megapixels: float
    read: Callable[[str], bytes] | None
    """Gives the file at a path. Without it, no path is an image."""
    files: dict[str, ImageFile] = field(default_factory=dict)
    """By their marks."""
    _count: int = 0

    def marks_of(self, cell: Any) -> list[str]:
        """A cell holds one image, a list of them or none. A CSV file has those written out."""
        if isinstance(cell, str) and _WRITTEN_OUT.match(cell):
            cell = parse_nested(cell, "bad image")
        if not isinstance(cell, list | tuple):
            cell = [] if _source_in(cell) is None else [cell]
        return list(map(self.mark_of, cell))

    def mark_of(self, given: Any) -> str:
        self._count += 1
        if self._count > self.max_images:
            most = self.max_images
            raise RowError(f"too many images: the row has over {most}, which is --max-images")
        source, name = _source_in(given), f"image {self._count}"
        if source is None:
            raise RowError(f"no image: {name} of the list is blank")
        if isinstance(source, str) and (start := _DATA_URL.match(source)):
            source = _from_base64(source[start.end() :], name)
        elif isinstance(source, str):
            source, name = self._at(source, name), repr(source[-120:])
        if not (isinstance(source, bytes) or hasattr(source, "getpixel")):
            raise RowError(f"bad image: {name} is of the type {type(source).__name__}")
        file = ImageFile.of(source, name, self.max_megapixels)
        return self.files.setdefault(file.mark, file).mark

    def in_messages(self, cell: Any, spare: list[str]) -> Any:
        """The cell with a text part for each image part. A bare one takes the next `spare` mark."""
        messages = parsed_if_possible(cell)
        if not (isinstance(messages, list | tuple) and any(map(_has_image, messages))):
            return cell

        def as_text(part: Any, number: int) -> Any:
            if not _is_image(part):
                return part
            if _source_in(part) is not None:
                return self.mark_of(part)
            if not spare:
                raise RowError(
                    f"no image: message {number} has an image part with nothing in it, and "
                    "--image-column has no image left for it"
                )
            return spare.pop(0)

        marked, before = list(messages), self._count
        for number, message in enumerate(messages):
            if _has_image(message):
                if str(message.get("role")).strip().lower() == "assistant":
                    raise RowError(f"bad image: message {number} is the assistant's, and has one")
                marked[number] = {
                    **message,
                    "content": [as_text(part, number) for part in message["content"]],
                }
        self._count = before  # each side of a pair may hold the same images
        return marked

    def _at(self, path: str, name: str) -> bytes:
        if self.read is None:
            raise RowError(
                f"bad image: {name} is not a data: URL with base64; a server reads no path and "
                "fetches no URL"
            )
        if _WEB.match(path):
            raise RowError(
                f"bad image: {name} is on the web, and is not fetched; download it first"
            )
        return self.read(path)


def may_show_images(cell: Any) -> bool:
    if isinstance(cell, str):
        return holds_messages(cell) and "image" in cell
    return isinstance(cell, list | tuple) and any(map(_has_image, cell))


def count_images(messages: Any) -> int:
    pictured = filter(_has_image, messages) if isinstance(messages, list) else ()
    return sum(_is_image(part) for message in pictured for part in message["content"])


def with_marks_first(prompt: Any, marks: Sequence[str]) -> Any:
    """Text or messages, with those images before the text of the user's first message."""
    if not marks:
        return prompt
    if isinstance(prompt, str) and not holds_messages(prompt):
        return "".join(marks) + prompt
    messages = parse_messages(prompt)
    for message in messages:
        if message["role"] == "user":
            own = message["content"]
            message["content"] = [*marks, *([own] if isinstance(own, str) else own)]
            return messages
    raise RowError("bad prompt: no message is the user's, so the images have no place")


def _has_image(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, Mapping) else None
    return isinstance(parts, list | tuple) and any(map(_is_image, parts))


def _is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and (part.get("type") or next(iter(part), "")) in _IMAGE_PARTS


def _source_in(given: Any) -> Any:
    """The bytes, text or PIL image within `datasets`' struct or a message's part, if it has one."""
    if isinstance(given, Mapping):
        key = next((key for key in _SOURCES if given.get(key) is not None), None)
        if key is None:  # a struct of nulls, or a part that only holds a place
            return None if given.keys() <= {*_SOURCES, "type", "text", "index"} else given
        if key == "base64" and isinstance(text := given[key], str) and not _DATA_URL.match(text):
            return f"data:;base64,{text}"
        return _source_in(given[key])
    if isinstance(given, os.PathLike):
        return os.fspath(given)
    if isinstance(given, bytearray | memoryview):
        return bytes(given)
    return None if isinstance(given, str) and not given.strip() else given


def _from_base64(text: str, name: str) -> bytes:
    try:
        return base64.b64decode(f"{unquote(text)}==", altchars=b"-_")
    except (binascii.Error, ValueError):
        raise RowError(f"bad image: {name} is not valid base64") from None
