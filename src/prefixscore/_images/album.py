"""The images that one model has met, each with its number and its tokens."""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.pictures import Picture, Processed, numbered
from prefixscore._engine.trie.ragged import Tokens, offsets_of
from prefixscore._errors import RowError, reworded
from prefixscore._images.files import MARKS, ImageFile, pillow
from prefixscore._images.processor import Processor
from prefixscore._text.rule import check_length
from prefixscore._text.tokenizer import Tokenizer

_MOST_KNOWN = 512  # one that is forgotten gets a new number, so it only misses the caches
_MOST_BYTES_READY = 256 << 20
_NUMBERS = count(-1, -1)
_TRIAL_SIZES = (96, 64), (64, 160)
_TRIAL_REPLY = "There are two pictures here, and both of them are only noise."


class _Known(NamedTuple):
    number: int
    text: str
    tokens: Tokens


@dataclass(frozen=True, eq=False)
class Shown(Picture):
    text: str
    """What the processor writes for it."""
    files: Sequence[ImageFile]
    """Those that are processed together with it, where it is the one at `place`."""
    place: int


class Album:
    def __init__(
        self,
        processor: Processor,
        tokenizer: Tokenizer,
        placeholder_id: int,
        context: int | None = None,
    ) -> None:
        self._context = context
        self.processor, self._tokenizer, self._placeholder_id = processor, tokenizer, placeholder_id
        self._known: OrderedDict[tuple[str, ...], list[_Known]] = OrderedDict()
        self._ready: OrderedDict[int, Processed] = OrderedDict()
        """What finding the latest images' tokens gave, so that encoding need not make it again."""
        self._lock = threading.Lock()

    def pictures(self, files: Sequence[ImageFile]) -> list[Shown]:
        """For the images of one prompt, in their order."""
        if len(files) > 1 and self._depend_on_each_other:
            return list(self._together(files))
        pictures: list[Shown] = []
        for file in files:  # of a great many, the rest are not decoded
            tokens = sum(len(picture.tokens) for picture in pictures)
            check_length(tokens, self._context, f"the first {len(pictures)} images have ")
            pictures += self._together([file])
        return pictures

    def written_out(self, text: str, files: Mapping[str, ImageFile]) -> tuple[str, list[Shown]]:
        """A text that is no chat, with the tokens of an image in place of each of these marks."""
        pieces = MARKS.split(text)
        places = [place for place in range(1, len(pieces), 2) if pieces[place] in files]
        pictures = self.pictures([files[pieces[place]] for place in places])
        for place, picture in zip(places, pictures, strict=True):
            pieces[place] = picture.text
        return "".join(pieces), pictures

    def trial(self) -> tuple[Fan, dict[str, Any]]:
        """A path with two images, as we lay it out and as the processor does."""
        processor, files = self.processor.untiled(), _noise()
        pictures = Album(processor, self._tokenizer, self._placeholder_id).pictures(files)
        prompt = (
            processor.chat_text(2) if processor.template else f"See {processor.placeholder * 2}"
        )
        before, between, after = prompt.split(processor.placeholder)
        ours = f"{before}{pictures[0].text}{between}{pictures[1].text}{after}{_TRIAL_REPLY}"
        tokens = self._tokenizer.with_bos(*self._tokenizer.encode([ours]))
        inputs = processor(prompt + _TRIAL_REPLY, [file.pixels() for file in files])
        if not np.array_equal(tokens, inputs["input_ids"][0]):
            raise ValueError("its processor changes the text around an image")
        path = numbered(tokens, pictures)
        return Fan.of_path(path, np.flatnonzero(path < 0)[-1] + 2, pictures), inputs

    @cached_property
    def _depend_on_each_other(self) -> bool:
        """LLaVA-OneVision, for one, tiles an image only if it is the prompt's only one."""
        processor, images = self.processor.untiled(), [file.pixels() for file in _noise()]
        apart = [processor.written_out([image])[1][0] for image in images]
        return processor.written_out(images)[1] != apart

    def _together(self, files: Sequence[ImageFile]) -> Iterator[Shown]:
        key, held = tuple(file.digest for file in files), sum(file.held_bytes for file in files)
        with self._lock:
            known, processed = self._known.get(key), None
        if known is None:
            processed, found = self._process(files)
            known, held = [_Known(next(_NUMBERS), *one) for one in found], held + _bytes(processed)
        with self._lock:
            known = self._known[key] = self._known.pop(key, known)  # another thread's may be there
            if len(self._known) > _MOST_KNOWN:
                self._known.popitem(last=False)
            if processed:
                self._ready[known[0].number] = processed
                while sum(map(_bytes, self._ready.values())) > _MOST_BYTES_READY:
                    self._ready.popitem(last=False)
        for place, (number, text, tokens) in enumerate(known):
            yield Shown(number, tokens, self._inputs, held // len(files), text, files, place)

    def _inputs(self, pictures: Sequence[Shown], touching: Sequence[bool]) -> Processed:
        first = pictures[0]
        if len(pictures) > 1:
            images = [picture.files[picture.place].pixels() for picture in pictures]
            joint = self.processor.between_words(images, touching)
            return Processed(joint, self._starts(joint, [one.tokens for one in pictures]))
        with self._lock:
            ready = self._ready.pop(first.number, None)
        inputs, starts = ready or self._process(first.files)[0]
        return Processed(inputs, [starts[first.place]])

    def _process(self, files: Sequence[ImageFile]) -> tuple[Processed, list[tuple[str, Tokens]]]:
        images = [file.pixels() for file in files]
        refusal = f"bad image: the model's processor refuses {files[0].name}: "
        with reworded(refusal, Exception, to=RowError):  # each processor has its own
            inputs, texts = self.processor.written_out(images)
            spans = list(map(self._span, self._tokenizer.encode(texts)))
            starts = self._starts(inputs, spans)
        return Processed(inputs, starts), list(zip(texts, spans, strict=True))

    def _span(self, tokens: Tokens) -> Tokens:
        if not len(own := np.flatnonzero(tokens == self._placeholder_id)):
            raise ValueError("it gets no placeholder tokens")
        return tokens[own[0] : own[-1] + 1]

    def _starts(self, inputs: Mapping[str, Any], spans: Sequence[Tokens]) -> list[int]:
        places = np.flatnonzero(inputs["input_ids"][0].numpy() == self._placeholder_id)
        counts = np.array([np.sum(span == self._placeholder_id) for span in spans])
        return places[offsets_of(counts)[:-1]].tolist()


def _bytes(processed: Processed) -> int:
    return sum(getattr(value, "nbytes", 0) for value in processed.inputs.values())


def _noise() -> list[ImageFile]:
    draws = np.random.default_rng(0)
    arrays = (draws.integers(0, 256, (*size, 3), np.uint8) for size in _TRIAL_SIZES)
    return [ImageFile.of(pillow().fromarray(array), "a test image", 1) for array in arrays]
