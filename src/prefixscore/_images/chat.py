"""One row's chat, whose messages have the marks of its images in their text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from prefixscore._errors import RowError
from prefixscore._images.album import Album, Shown
from prefixscore._images.files import MARKS, ImageFile
from prefixscore._text.chat import Chat, Slot
from prefixscore._text.messages import Message, text_of


@dataclass(frozen=True, kw_only=True)
class ImageChat(Chat):
    """What it renders has each image written out, as the model's processor does that."""

    album: Album
    files: Mapping[str, ImageFile]
    _shown: dict[tuple[str, ...], list[Shown]] = field(default_factory=dict)

    @staticmethod
    def of(chat: Chat, album: Album, files: Mapping[str, ImageFile]) -> "ImageChat":
        same = {own.name: getattr(chat, own.name) for own in fields(Chat)}
        if not chat.template and album.processor.template != chat.hf.chat_template:
            same |= {"template": album.processor.template, "_takes_parts": {}}
        return ImageChat(**same, album=album, files=files)

    def slot(self, prompt: object, tools: object = None) -> Slot:
        pictures = self.pictures(self.messages(prompt))
        return replace(super().slot(prompt, tools), pictures=pictures)

    def pictures(self, messages: Sequence[Message]) -> Sequence[Shown]:
        found = (mark for message in messages for mark in MARKS.findall(text_of(message)))
        if (marks := tuple(mark for mark in found if mark in self.files)) not in self._shown:
            self._shown[marks] = self.album.pictures([self.files[mark] for mark in marks])
        return self._shown[marks]

    def _render(
        self, messages: Sequence[Message], tools: object, *, parts: bool, **options: Any
    ) -> str:
        pictures, placeholder = self.pictures(messages), self.album.processor.placeholder
        text = super()._render(messages, tools, parts=parts or bool(pictures), **options)
        if not pictures:
            return text
        first, *pieces = text.split(placeholder)
        if len(pieces) > len(pictures):
            raise RowError(f"media placeholder: the text has {placeholder}, which is for an image")
        if len(pieces) < len(pictures):
            raise RowError("image lost: the chat template leaves an image out")
        return first + "".join(p.text + after for p, after in zip(pictures, pieces, strict=True))

    def _parts(self, texts: Sequence[str]) -> list[dict[str, str]]:
        pieces = [piece for text in texts for piece in MARKS.split(text) if piece] or [""]
        return [
            {"type": "image"} if piece in self.files else {"type": "text", "text": piece}
            for piece in pieces
        ]
