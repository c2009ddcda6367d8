"""A forest's images, as each of its passes meets them."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefixscore._engine.device.transfers import upload
from prefixscore._engine.hf.backbone import Pasted
from prefixscore._engine.hf.vision import BothWays, Encoded, Vision
from prefixscore._engine.kernels.interface import Kernel, LayerRule
from prefixscore._engine.trie.forest import Forest
from prefixscore._engine.trie.pictures import places_of
from prefixscore._engine.trie.ragged import Indices


class _Part(NamedTuple):
    """Those of an image's tokens that are in one pass."""

    rows: slice
    """Among the pass's nodes."""
    own: slice
    """Among the image's tokens."""
    encoded: Encoded


class ForestPictures:
    """An image is encoded only once a pass has to compute its nodes, so not if those are cached."""

    def __init__(self, vision: Vision, forest: Forest) -> None:
        self._vision, self._forest = vision, forest
        self._places = places_of(forest.token, forest.pictures)
        self._starts = np.array([start for start, _ in self._places], np.int64)
        self._stops = self._starts + [len(picture.tokens) for _, picture in self._places]

    def split(self, nodes: Indices, passes: int) -> list[Indices]:
        """Even passes. If an image's tokens see later ones, a cut within it moves to its end."""
        pieces = np.array_split(nodes, passes)
        if not self._vision.masks:
            return pieces
        cuts = np.array([piece[0] for piece in pieces[1:]], np.int64)
        last = np.searchsorted(self._starts, cuts) - 1
        cuts = np.where(last < 0, cuts, np.maximum(cuts, self._stops[last]))
        return [piece for piece in np.split(nodes, np.searchsorted(nodes, cuts)) if len(piece)]

    def for_pass(self, kind: type[Kernel], nodes: Indices, keys: Indices) -> tuple[Any, Pasted]:
        """The kernel of a pass over `nodes`, and what the language model is given for them."""
        forest, device = self._forest, self._vision.backbone.device
        inside = list(self._inside(nodes))
        kernel: Any = kind(forest, nodes, keys, device)
        axes = upload(self._positions(nodes, inside), device)
        arguments: dict[str, Any] = {"position_ids": axes if len(axes) == 1 else axes[:, None]}
        if not inside:
            return kernel, Pasted(arguments)

        is_image = forest.token[nodes] < 0
        if layers := len(inside[0].encoded.added):
            arguments["visual_pos_masks"] = upload(is_image, device)[None]
            arguments["deepstack_visual_embeds"] = [
                torch.cat([part.encoded.added[layer][part.own] for part in inside])
                for layer in range(layers)
            ]
        if self._vision.masks:
            arguments["attention_mask"] = self._vision.masks
            both_ways = kind(self._widened(nodes, keys, inside), nodes, keys, device)
            kernel = _ByRule(kernel, both_ways)
        ids = torch.cat([part.encoded.ids[part.own] for part in inside])
        embeddings = torch.cat([part.encoded.embeddings[part.own] for part in inside])
        return kernel, Pasted(
            arguments, (upload(np.flatnonzero(is_image), device), ids, embeddings)
        )

    def _inside(self, nodes: Indices) -> Iterator[_Part]:
        firsts, stops = np.searchsorted(nodes, self._starts), np.searchsorted(nodes, self._stops)
        for index in np.flatnonzero(firsts < stops):
            (start, picture), first, stop = self._places[index], firsts[index], stops[index]
            own = slice(nodes[first] - start, nodes[stop - 1] + 1 - start)
            yield _Part(slice(first, stop), own, self._vision.encoded(picture))

    def _positions(self, nodes: Indices, inside: list[_Part]) -> Indices:
        forest = self._forest
        positions = forest.depth[nodes][None]
        for index in np.flatnonzero(forest.seen_by(self._starts, nodes)):
            start, picture = self._places[index]
            is_after = (self._stops[index] <= nodes) & (nodes < forest.end[start])
            positions = positions + self._vision.shift(picture) * is_after
        for rows, own, encoded in inside:
            positions[:, rows] += encoded.offsets[:, own]
        return positions

    def _widened(self, nodes: Indices, keys: Indices, inside: list[_Part]) -> Forest:
        first_viewers = keys.copy()
        for rows, own, encoded in inside:
            if encoded.blocks is not None:
                start = nodes[rows.start] - own.start
                first_viewers[-len(nodes) :][rows] = start + encoded.blocks[own]
        same = (getattr(self._forest, field.name) for field in fields(Forest))
        return _Widened(*same, first_viewers=first_viewers)


@dataclass(frozen=True, kw_only=True)
class _Widened(Forest):
    """A forest in which the keys of one pass are seen from these nodes on."""

    first_viewers: Indices

    def viewers(self, keys: Indices, queries: Indices) -> tuple[Indices, Indices]:
        return np.searchsorted(queries, self.first_viewers), super().viewers(keys, queries)[1]


@dataclass(frozen=True)
class _ByRule:
    causal: Kernel
    both_ways: Kernel

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        kernel = self.both_ways if isinstance(rule.predicate, BothWays) else self.causal
        return kernel(query, key, value, rule)
