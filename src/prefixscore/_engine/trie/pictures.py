"""Images among tokens.

Every image has the same placeholder tokens, so a trie of those would merge different images. In a
path, each of an image's tokens is therefore replaced by a negative number that is that image's own.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import RowError


class Processed(NamedTuple):
    """What a model's processor makes of some images, with a little text around them."""

    inputs: Mapping[str, Any]
    starts: list[int]
    """Where each image's tokens start in `inputs["input_ids"]`."""


@dataclass(frozen=True, eq=False)
class Picture:
    number: int
    """No other image ever has it in this process, so it is also a sound key for the caches."""
    tokens: Tokens
    """The processor's, from the first placeholder to the last, with any marks between tiles."""
    process: Callable[[Sequence[Any], Sequence[bool]], Processed]
    """Takes pictures of one prompt, in their order, and whether each touches the one before."""
    held_bytes: int
    """What it keeps in memory until it is encoded."""


def numbered(tokens: Tokens, pictures: Sequence[Picture]) -> Tokens:
    """A prompt's tokens with the numbers of its pictures, which are given in their order."""
    tokens, placeholder = tokens.copy(), pictures[0].tokens[0]
    for picture in pictures:
        start = int(np.argmax(tokens == placeholder))
        own = tokens[start : start + len(picture.tokens)]
        if not np.array_equal(own, picture.tokens):
            break
        own[:] = picture.number
    else:
        if placeholder not in tokens:
            return tokens
    raise RowError(
        f"media placeholder: the text has token {placeholder}, which stands for an image"
    )


def places_of(tokens: np.ndarray, pictures: Sequence[Picture]) -> list[tuple[int, Picture]]:
    """Where each picture starts in a path, or among a forest's nodes: none branches within one."""
    by_number = {picture.number: picture for picture in reversed(pictures)}
    inside, found, passed = np.flatnonzero(tokens < 0), [], 0
    while passed < len(inside):
        picture = by_number[tokens[inside[passed]]]
        found.append((int(inside[passed]), picture))
        passed += len(picture.tokens)
    return found
