"""Paths with images that share nothing: the model's own processor and forward, once for each."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import download
from prefixscore._engine.hf.vision import Stopped, Vision
from prefixscore._engine.kernels.head import read_targets
from prefixscore._engine.trie.fans import Fan, Taps
from prefixscore._engine.trie.pictures import Picture, Processed, places_of
from prefixscore._engine.trie.ragged import Tokens


@dataclass(frozen=True)
class OwnForward:
    vision: Vision

    def read(self, fans: Sequence[Fan], top: int | None, taps: Taps = ()) -> Callable[[], Tensor]:
        """As `OneByOne.read`."""
        values, stats = [], self.vision.stats
        for fan in fans:
            paths = fan.paths()
            places = places_of(paths[0], fan.pictures)
            touching = [paths[0][start - 1] < 0 for start, _ in places]
            processed = fan.pictures[0].process([picture for _, picture in places], touching)
            for path in paths:
                inputs = _laid_out(processed, path, places)
                values.append(self.values(inputs, len(fan.stem), top, taps))
                stats.computed_tokens += len(path)
                stats.encoded_images += len(places)
        return download(torch.cat(values).float())

    def values(
        self, inputs: Mapping[str, Any], stem: int, top: int | None, taps: Taps = ()
    ) -> Tensor:
        """The rows of `Reads` for one path, whose branch follows `stem` tokens."""
        backbone, inputs = self.vision.backbone, self.vision.on_device(inputs)
        targets = inputs["input_ids"][0, stem:].clamp(max=backbone.vocabulary - 1).cpu().numpy()
        if top is None:
            with backbone.tapped(taps):
                return self._states(inputs)[-len(targets) if taps else -1 :].clone()
        model, tail = self.vision.model, len(targets) + 1
        trims = "logits_to_keep" in inspect.signature(model.forward).parameters
        with backbone.float32_logits():
            output = model(**inputs, use_cache=False, **({"logits_to_keep": tail} if trims else {}))
        logits, rows = output.logits[0, -tail:-1], np.arange(len(targets))
        return read_targets(logits, rows, targets, lambda some: [some], 256, top)

    def _states(self, inputs: Mapping[str, Any]) -> Tensor:
        def stop(_body: Any, _given: Any, output: Any) -> None:
            raise Stopped(output.last_hidden_state[0])

        with self.vision.backbone.body.register_forward_hook(stop):
            try:
                self.vision.model(**inputs, use_cache=False)
            except Stopped as stopped:
                return stopped.args[0]
        raise RuntimeError("its forward does not call its language model")


def _laid_out(
    processed: Processed, path: Tokens, places: list[tuple[int, Picture]]
) -> dict[str, Any]:
    """The processor's output for these images, with the path in place of its own little text.

    Whatever it has for each token, a text token gets what follows the image before it.
    """
    inputs, ids = dict(processed.inputs), path.astype(np.int64)
    sources = np.zeros(len(path), np.int64)
    for (start, picture), own in zip(places, processed.starts, strict=True):
        count = len(picture.tokens)
        ids[start : start + count] = picture.tokens
        sources[start:] = own + np.minimum(np.arange(len(path) - start), count)
    for name, value in processed.inputs.items():
        is_by_token = "pixel" not in name and isinstance(value, Tensor)
        if is_by_token and value.shape[:2] == processed.inputs["input_ids"].shape:
            inputs[name] = value[:, sources]
    return inputs | {"input_ids": torch.from_numpy(ids)[None]}
