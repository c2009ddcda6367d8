"""A model's own processor, and the text that it writes for an image."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from functools import cached_property
from os.path import commonprefix
from typing import Any

from prefixscore._errors import UsageError
from prefixscore._text.chat import MARKER

_GAP = MARKER.format("gap")
_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")


@dataclass(frozen=True)
class Processor:
    hf: Any
    options: Mapping[str, Any]
    template: str | None
    """For chats with images. A tokenizer's own may know only text."""

    def check_options(self) -> None:
        """transformers would only warn of one that it does not know, and go on without it."""
        for name in self.options:
            if name not in self._known_options:
                alike = get_close_matches(name, self._known_options, 3) or self._known_options
                raise UsageError(
                    f"--processor-option: {type(self.hf).__name__} has no {name!r}; "
                    f"it has {', '.join(alike)}"
                )

    def untiled(self) -> "Processor":
        """For trials, which gain nothing by many tokens."""
        off = {name: False for name in _TILING if name in self._known_options}
        return replace(self, options={**self.options, **off})

    @cached_property
    def placeholder(self) -> str:
        """What the chat template writes for an image part."""
        if not self.template:
            return str(self.hf.image_token)
        without, with_one = (self.chat_text(count).partition(_GAP)[0] for count in (0, 1))
        if not (written := with_one[len(commonprefix([without, with_one])) :].strip()):
            raise ValueError("its chat template writes nothing for an image")
        return written

    def chat_text(self, images: int) -> str:
        """One message from the user, of that many images and a word."""
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": _GAP}]
        chat = [{"role": "user", "content": parts}]
        return self.hf.tokenizer.apply_chat_template(
            chat, chat_template=self.template, tokenize=False
        )

    def __call__(self, text: str, images: Sequence[Any]) -> dict[str, Any]:
        """The model's inputs, as the processor's `apply_chat_template` asks for them."""
        return self._run(self.hf, text, images)

    def between_words(self, images: Sequence[Any], touching: Sequence[bool]) -> dict[str, Any]:
        """Llama 3.2 shows text all the images of the last run, so those that touch stay so."""
        text = "".join(_GAP * (not touches) + self.placeholder for touches in touching)
        return self(text + _GAP, images)

    def written_out(self, images: Sequence[Any]) -> tuple[dict[str, Any], list[str]]:
        """The inputs for the images between words, and the text that stands for each.

        A processor hands that text only to its tokenizer, so that is where it is taken from.
        """
        listening = copy.copy(self.hf)
        listening.tokenizer = listener = _Listener(self.hf.tokenizer)
        inputs = self._run(listening, _GAP + (self.placeholder + _GAP) * len(images), images)
        texts = listener.heard.split(_GAP)[1:-1]
        if len(texts) != len(images):
            raise ValueError("its processor does not write an image out as text")
        return inputs, texts

    def _run(self, hf: Any, text: str, images: Sequence[Any]) -> dict[str, Any]:
        bos = self.hf.tokenizer.bos_token
        once = {"add_special_tokens": False} if bos and text.startswith(bos) else {}
        return dict(
            hf(text=[text], images=[[*images]], return_tensors="pt", **once, **self.options)
        )

    @cached_property
    def _known_options(self) -> list[str]:
        kinds = [getattr(self.hf.image_processor, "valid_kwargs", None)]
        if whole := getattr(self.hf, "valid_processor_kwargs", None):
            kinds.append(whole.__annotations__.get("images_kwargs"))
        names = {name for kind in kinds for name in getattr(kind, "__annotations__", ())}
        names |= set(inspect.signature(self.hf.__call__).parameters)
        return sorted(names - {"images", "text", "videos", "audio", "kwargs", "return_tensors"})


class _Listener:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.heard = tokenizer, ""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *others: Any, **options: Any) -> Any:
        if _GAP in (first := text if isinstance(text, str) else text[0]):
            self.heard = first
        return self._tokenizer(text, *others, **options)
