"""One image, checked by its header and known by its content. It is decoded only when needed."""

import hashlib
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from prefixscore._errors import RowError, UsageError, first_line

MARKS = re.compile("(\ufffc[0-9a-f]{64}\ufffc)")
"""In a text, an image stands as its digest between two object replacement characters."""

# Pillow knows others, but it reads some with outside programs, and decodes others as it opens them.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_MOST_ELONGATED = 200  # a processor that scales the short side up would need gigabytes for a strip


@dataclass(frozen=True)
class ImageFile:
    digest: str
    content: Any = field(compare=False, repr=False)
    """A file's bytes, or a PIL image that is ours alone."""
    name: str = field(compare=False, repr=False)
    """What an error calls it."""

    @staticmethod
    def of(given: Any, name: str, max_megapixels: float) -> "ImageFile":
        """From bytes or a PIL image. The size is checked before any pixel is decoded."""
        with _reading(name, max_megapixels):
            image = _opened(given) if isinstance(given, bytes) else given
            _check_size(image.width, image.height, name, max_megapixels)
            if isinstance(given, bytes):
                return ImageFile(hashlib.sha256(given).hexdigest(), given, name)
            image = _upright(image)
            digest = hashlib.sha256(str(image.size).encode())
            digest.update(image.tobytes())
            return ImageFile(digest.hexdigest(), image, name)

    @property
    def mark(self) -> str:
        return f"\ufffc{self.digest}\ufffc"

    @property
    def held_bytes(self) -> int:
        content = self.content
        return len(content) if isinstance(content, bytes) else 4 * content.width * content.height

    def pixels(self) -> Any:
        """As transformers' `load_image` gives them: the first frame, upright, in RGB."""
        with _reading(self.name):
            is_file = isinstance(self.content, bytes)
            return _upright(_opened(self.content)) if is_file else self.content

    def thumbnail(self, side: int) -> bytes:
        """A small JPEG file."""
        from PIL import ImageOps

        image, file = self.pixels(), io.BytesIO()
        if max(image.size) > side:
            image = ImageOps.contain(image, (side, side))
        image.save(file, "JPEG", quality=80, comment="")
        return file.getvalue()


def pillow() -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise UsageError("images need the images extra: pip install '.[images]'") from error
    return Image


def _opened(data: bytes) -> Any:
    library = pillow()
    library.init()
    known = [name for name in _FORMATS if name in library.OPEN]
    return library.open(io.BytesIO(data), formats=known)


def _upright(image: Any) -> Any:
    from PIL import ImageOps

    return ImageOps.exif_transpose(image).convert("RGB")


def _check_size(width: int, height: int, name: str, max_megapixels: float) -> None:
    size = f"{name} is {width:,} by {height:,} pixels"
    if width * height > max_megapixels * 1e6:
        raise RowError(f"image too large: {size}, and --max-megapixels is {max_megapixels:g}")
    if max(width, height) > _MOST_ELONGATED * min(width, height):
        raise RowError(f"bad image: {size}; one side may be {_MOST_ELONGATED} times the other")


@contextmanager
def _reading(name: str, max_megapixels: float | None = None) -> Iterator[None]:
    library = pillow()
    try:
        yield
    except RowError:
        raise
    except library.UnidentifiedImageError:
        kinds = ", ".join(_FORMATS[:-1])
        raise RowError(f"bad image: {name} is not a file of {kinds} or {_FORMATS[-1]}") from None
    except (library.DecompressionBombError, library.DecompressionBombWarning) as error:
        pixels = int(re.findall(r"\d+", str(error))[0])
        is_ours = max_megapixels is not None and pixels > max_megapixels * 1e6
        limit = f"--max-megapixels is {max_megapixels:g}" if is_ours else "Pillow refuses that many"
        raise RowError(f"image too large: {name} has {pixels:,} pixels, and {limit}") from None
    except Exception as error:  # each of Pillow's decoders has its own
        raise RowError(f"bad image: {name} is damaged ({first_line(error)})") from None
