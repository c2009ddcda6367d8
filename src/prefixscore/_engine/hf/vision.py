"""What a vision-language model hands its language model for an image.

The model's own forward runs on the image with a little text around it, and is stopped as it calls
its language model. The embeddings, positions and masks of that call are then taken apart, so there
is no code for each family.
"""

from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.hf.attention import Mask
from prefixscore._engine.hf.backbone import Backbone
from prefixscore._engine.kernels.interface import CannotShareError, Predicate
from prefixscore._engine.trie.fans import Stats
from prefixscore._engine.trie.pictures import Picture
from prefixscore._engine.trie.ragged import Indices

_TOKENS_KEPT = 1 << 14  # of the latest images, for the rows that show them after other text
_SHIFTS_KEPT = 1 << 17  # more images than the prefix cache has tokens


@dataclass(frozen=True)
class Encoded:
    """A row for each of an image's tokens."""

    ids: Tensor
    """What the model looks up for them, before it puts `embeddings` in their place."""
    embeddings: Tensor
    offsets: Indices
    """[axes, tokens]: their positions, less their depths. Qwen counts along an image's sides."""
    added: list[Tensor]
    """What Qwen3-VL adds after each of its first layers."""
    blocks: Indices | None
    """For each, the first token that sees it, where they also see later ones, as in Gemma."""


@dataclass(frozen=True)
class BothWays:
    """A layer's mask rule, which also lets an image's token see the later ones of its block."""

    causal: Predicate

    def __call__(self, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return self.causal(batch, head, query, torch.minimum(key, query))


class Stopped(Exception):
    """Ends a forward early. Its argument is what was wanted of it."""


class Vision:
    """`model` is the whole vision-language model, whose language model is the backbone's."""

    def __init__(self, model: Any, backbone: Backbone, stats: Stats) -> None:
        self.model, self.backbone, self.stats = model, backbone, stats
        self.masks: Mask | dict[str, Mask] | None = None
        """For the passes with images, if some layers look both ways. Encoding one shows that."""
        self._latest: OrderedDict[int, Encoded] = OrderedDict()
        self._shifts: OrderedDict[int, Indices] = OrderedDict()

    def forget(self) -> None:
        self._latest.clear()

    def encoded(self, picture: Picture) -> Encoded:
        found = self._latest.pop(picture.number, None) or self._encode(picture)
        room = _TOKENS_KEPT - len(found.ids) - sum(len(e.ids) for e in self._latest.values())
        while room < 0 and self._latest:
            room += len(self._latest.popitem(last=False)[1].ids)
        self._latest[picture.number] = found
        return found

    def shift(self, picture: Picture) -> Indices:
        """[axes, 1]: how it moves the positions of later tokens. A cached image needs only this."""
        if picture.number not in self._shifts:
            self._encode(picture)
        return self._shifts[picture.number]

    def on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        def moved(value: Tensor) -> Tensor:
            dtype = self.backbone.dtype if value.is_floating_point() else None
            return value.to(self.backbone.device, dtype)

        return {name: moved(v) if isinstance(v, Tensor) else v for name, v in inputs.items()}

    def _encode(self, picture: Picture) -> Encoded:
        inputs, [start] = picture.process([picture], [False])
        call, span = self._call_of(inputs), slice(start, start + len(picture.tokens))
        if (embeddings := call.get("inputs_embeds")) is None:
            raise CannotShareError("it gives its language model no embeddings")
        length = inputs["input_ids"].shape[1]
        if embeddings.shape[1] != length:
            raise CannotShareError("it adds tokens of its own for an image")

        moved = np.zeros((1, length), np.int64)
        if (positions := call.get("position_ids")) is not None:
            moved = positions.reshape(-1, length).cpu().numpy() - np.arange(length)
        moved = moved - moved[:, start - 1, None]
        self._shifts[picture.number] = moved[:, span.stop, None].copy()
        if len(self._shifts) > _SHIFTS_KEPT:
            self._shifts.popitem(last=False)

        added = []
        for features in call.get("deepstack_visual_embeds") or ():
            spread = features.new_zeros(length, features.shape[-1])
            spread[call["visual_pos_masks"][0]] = features
            added.append(spread[span])
        blocks = self._blocks(call.get("attention_mask"), span, length)
        self.stats.encoded_images += 1
        return Encoded(call["ids"][0, span], embeddings[0, span], moved[:, span], added, blocks)

    def _call_of(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The language model's arguments and, as `ids`, the tokens that were embedded for it."""
        body, inputs = self.backbone.body, self.on_device(inputs)
        looked_up = {"ids": inputs["input_ids"].clamp(max=self.backbone.vocabulary - 1)}

        def note(_table: Any, given: tuple[Tensor, ...]) -> None:
            if given and given[0].shape == inputs["input_ids"].shape:
                looked_up["ids"] = given[0]

        def stop(_body: Any, _given: Any, arguments: dict[str, Any]) -> None:
            raise Stopped(arguments)

        with ExitStack() as changes:
            changes.enter_context(self.backbone.our_attention())
            changes.enter_context(body.get_input_embeddings().register_forward_pre_hook(note))
            changes.enter_context(body.register_forward_pre_hook(stop, with_kwargs=True))
            try:
                self.model(**inputs, use_cache=False)
            except Stopped as stopped:
                return stopped.args[0] | looked_up
        raise CannotShareError("its forward does not call its language model")

    def _blocks(self, masks: Any, span: slice, length: int) -> Indices | None:
        """Raises unless `self.masks`, with these blocks, allow just what the model's own do."""
        if not _by_layer_type(masks):
            return None
        places = torch.arange(length, device=self.backbone.device)
        zero, query, key = places.new_zeros(()), places[:, None], places[None, :]
        seen = {
            kind: mask.predicate(zero, zero, query, key)
            for kind, mask in _by_layer_type(masks).items()
        }
        ahead = {kind: own for kind, own in seen.items() if own[span].triu(span.start + 1).any()}
        if not ahead:
            return None
        first = next(iter(ahead.values())).int().argmax(0)
        ours = {k: BothWays(rule) if k in ahead else rule for k, rule in self._text_rules.items()}
        for kind, own in seen.items():
            allowed = (first <= query) & ours[kind](zero, zero, query, key)
            if first[span].min() < span.start or not torch.equal(own, allowed):
                raise CannotShareError("its attention within an image follows another rule")
        made = {kind: Mask(mask_function=rule) for kind, rule in ours.items()}
        self.masks = made.get("", made)
        return first[span].cpu().numpy() - span.start

    @cached_property
    def _text_rules(self) -> dict[str, Predicate]:
        masks = self._call_of({"input_ids": self.backbone.blanks(2)}).get("attention_mask")
        if not (found := _by_layer_type(masks)):
            raise CannotShareError("it builds no attention mask for text")
        return {kind: mask.predicate for kind, mask in found.items()}


def _by_layer_type(masks: Any) -> dict[str, Mask]:
    named = masks if isinstance(masks, Mapping) else {"": masks}
    return {kind: mask for kind, mask in named.items() if isinstance(mask, Mask)}
