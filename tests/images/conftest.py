import base64
import io
from functools import cache
from types import SimpleNamespace

import pytest

from benchmarks import tiny_vision
from prefixscore import Scorer


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """Gives a tiny vision-language model: its folder, and its own forward as the reference."""

    @cache
    def build(kind):
        processor = tiny_vision.tiny_processor(kind)
        model = tiny_vision.tiny_vision_model(kind, processor)

        def own(content, images, reply, *, before=(), **options):
            """`content` is the user's, where None stands for an image. Plain text follows all."""
            content = [*[None] * len(images), content] if isinstance(content, str) else content
            parts = [{"type": "text", "text": t} if t else {"type": "image"} for t in content]
            chat = [*before, {"role": "user", "content": parts}]
            found = tiny_vision.own_log_probs(
                model, processor, chat, images, f" {reply}", **options
            )
            return sum(found[1:])  # the space is the template's

        folder = tiny_vision.save(model, processor, tmp_path_factory.mktemp(kind))
        return SimpleNamespace(folder=folder, model=model, processor=processor, own=own)

    return build


@pytest.fixture(scope="session")
def smol(family):
    """The architecture of SmolVLM, which tiles its images."""
    return family("idefics3")


@pytest.fixture(scope="session")
def seeing(smol):
    return Scorer(smol.folder)


@pytest.fixture(scope="session")
def as_file():
    def saved(image, kind="PNG", **options):
        image.save(file := io.BytesIO(), kind, **options)
        return file.getvalue()

    return saved


@pytest.fixture(scope="session")
def as_url(as_file):
    return lambda image: f"data:image/png;base64,{base64.b64encode(as_file(image)).decode()}"
