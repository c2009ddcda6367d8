"""The options of every task that shows a model images, and where a row's images are."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

from prefixscore._errors import RowError, UsageError
from prefixscore._images.cells import RowImages, may_show_images, with_marks_first
from prefixscore._images.chat import ImageChat
from prefixscore._images.files import ImageFile
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.chat_task import ChatTask
from prefixscore._table.task import Prepared, Row
from prefixscore._text.chat import Chat

IMAGES = "images"
"""Where a call with one row, and each of its examples, has its images."""


class Marked(NamedTuple):
    """A row whose messages have marks in place of their image parts."""

    row: Row
    first: Sequence[str] = ()
    """The marks of its other images."""
    files: Sequence[ImageFile] = ()

    def before(self, prompt: Any) -> Any:
        return with_marks_first(prompt, self.first)


class Folders(Protocol):
    def read(self, path: str, source_file: str | None) -> bytes:
        """The file at a path, in a row of that input file. It raises `RowError`."""


def lone_row_images(images: Any, examples: Any) -> dict[str, Any]:
    """The options for a call with one row, and its examples with an entry for images."""
    rows = examples if isinstance(examples, list | tuple) else ()
    if not (images or any(isinstance(row, Mapping) and row.get(IMAGES) for row in rows)):
        return {"image_column": None}
    filled = [{**row, IMAGES: row.get(IMAGES) or []} for row in rows if isinstance(row, Mapping)]
    return {"image_column": [IMAGES], **({"examples": filled} if filled else {})}


@dataclass(frozen=True, kw_only=True)
class ImageTask(ChatTask[Prepared]):
    image_column: Sequence[str] | None = option(
        None, help="A column of images or their paths, shown before the user's text. Repeatable."
    )
    image_root: str | None = option(
        None, help="A folder besides the input's own, under which the paths of images may lie."
    )
    max_images: int = option(8, minimum=1, help="A row with more images fails.")
    max_megapixels: float = option(32, minimum=0, help="A larger image fails, and is not decoded.")
    _folders: Folders | None = field(default=None, repr=False, compare=False)
    """Where paths lead. Without it, as on a server, a path is no image."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [self.image_column] if isinstance(self.image_column, str) else self.image_column
        object.__setattr__(self, "image_column", list(names) if names else None)
        if self.image_root is not None and "://" not in str(self.image_root):
            root = os.path.abspath(os.path.expanduser(self.image_root))  # a report runs elsewhere
            object.__setattr__(self, "image_root", root)
        if names and hasattr(self, "chat"):
            object.__setattr__(self, "chat", True)

    def identity(self) -> dict[str, Any]:
        return {name: own for name, own in super().identity().items() if name != "_folders"}

    def check(self, model: Model) -> None:
        super().check(model)
        if self.image_column or model.options.processor_options:
            _ = model.album

    def load(self, model: Model) -> None:
        super().load(model)
        if self.image_column:
            model.engine.see()

    def message_columns(self) -> list[str]:
        """Those whose messages may have image parts."""
        return []

    @property
    def may_have_images(self) -> bool:
        return bool(self.image_column or self.message_columns())

    def marked(self, row: Row) -> Marked:
        """Read a row's images, and check their headers."""
        names = [name for name in self.message_columns() if may_show_images(row.get(name))]
        if not (names or self.image_column):
            return Marked(row)
        source = row.get(self.column_prefix + "source_file")
        read = partial(self._folders.read, source_file=source) if self._folders else None
        images = RowImages(self.max_images, self.max_megapixels, read)
        cells = [row.get(name) for name in self._image_columns]
        marks = [mark for cell in cells for mark in images.marks_of(cell)]
        # Each side of a pair may hold the whole conversation, and so a place for every image.
        spares = {name: marks.copy() for name in names}
        row = {**row, **{name: images.in_messages(row[name], spares[name]) for name in names}}
        if (
            self.image_column
            and not images.files
            and not any(cell in ([], (), "[]") for cell in cells)
        ):
            raise RowError(f"no image: {self.image_column[0]!r} is empty")
        return Marked(row, min(spares.values(), key=len, default=marks), [*images.files.values()])

    @property
    def _image_columns(self) -> Sequence[str]:
        return self.image_column or ()

    def optional_columns(self) -> list[str]:
        """Paths are relative to the row's file."""
        return [self.column_prefix + "source_file"] if self._folders else []

    def _chat_about(self, model: Model, files: Iterable[ImageFile]) -> Chat:
        if not (by_mark := {file.mark: file for file in files}):
            return self._chat(model)
        try:
            return ImageChat.of(self._chat(model), model.album, by_mark)
        except UsageError as error:
            raise RowError(f"not text: the row has an image, and {error}") from error
