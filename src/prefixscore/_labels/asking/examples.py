"""Worked examples: one seeded draw for a whole job, and how they come before a row."""

import hashlib
import json
import random
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from prefixscore._images.files import ImageFile
from prefixscore._text.messages import Message, parse_messages, text_of

Offers = Mapping[str, Collection[str]]
"""The candidates of all that a row asks, each under its `digest`."""

_SPARES = 2
_SPLIT = re.compile(
    r"(^|[-_.])(train(ing)?|dev|val(id(ation)?)?|test(ing)?)(-\d+-of-\d+)?$", re.IGNORECASE
)


@dataclass(frozen=True, slots=True)
class Example:
    prompt: Any
    """Text or messages, or the fields of a prompt that depends on the model."""
    reply: str
    answer: str
    """The right candidate, where `reply` may be its letter."""
    about: str
    """The `digest` of what its row asks."""
    images: Sequence[ImageFile] = ()
    """Those whose marks are in its prompt."""


@dataclass(frozen=True, slots=True)
class Draw:
    shown: list[Example]
    spare: list[Example]
    """They stand in where a row would be shown its own answer."""

    @staticmethod
    def of(pool: Iterable[Example], shots: int, seed: str) -> "Draw":
        """The labels take turns. If all the examples are needed, they keep their order."""
        examples = list({(one.about, one.answer): one for one in pool}.values())
        if len(examples) <= shots:
            return Draw(examples, [])
        draws, by_label = random.Random(seed), defaultdict(list)
        draws.shuffle(examples)
        for example in examples:
            by_label[example.reply].append(example)
        in_turn = [one for turn in zip_longest(*by_label.values()) for one in turn if one]
        # Shuffled again, or else the labels would repeat in a pattern that a model can continue.
        return Draw(draws.sample(in_turn[:shots], shots), in_turn[shots : shots + _SPARES])

    def before(self, own: Offers) -> tuple[list[Example], tuple[str, ...]]:
        """The examples for one row, and its warnings."""

        def gives_away(example: Example) -> bool:
            return example.answer in own.get(example.about, ())

        spare = (example for example in self.spare if not gives_away(example))
        found = [next(spare, None) if gives_away(example) else example for example in self.shown]
        kept = [example for example in found if example]
        warning = "fewer examples: the row is one of the examples, and no other can take its place"
        return kept, (warning,) * (len(kept) < len(found))


def digest(*cells: object) -> str:
    """The same for cells that read alike, whatever format of file holds them."""
    texts = [c.strip() if isinstance(c, str) else json.dumps(c, default=str) for c in cells]
    return hashlib.sha256(json.dumps(texts).encode()).hexdigest()[:16]


def subject_of(path: str) -> str:
    """`anatomy`, for `dev/anatomy_dev.csv` and for `anatomy/test-00000-of-00001.parquet`."""
    return next(reversed(names_in(path)), "")


def names_in(path: str) -> list[str]:
    """Those of its folders and its file, less any split."""
    *folders, name = path.split("/")
    names = [*folders, re.sub(r"(\.(jsonl?|csv|tsv|txt))?\.\w+$", "", name)]
    return list(filter(None, (_SPLIT.sub("", name) for name in names)))


def after_examples(examples: Sequence[Example], prompt: str) -> str:
    solved = (example.prompt + example.reply.removesuffix("\n") for example in examples)
    return "\n\n".join([*solved, prompt])


def after_turns(examples: Sequence[Example], prompt: object) -> object:
    """The same as messages. Only the row's own system message is kept, and it stays first."""
    if not examples:
        return prompt
    own, turns = parse_messages(prompt), list[Message]()
    for example in examples:
        turns += [m for m in parse_messages(example.prompt) if m["role"] != "system"]
        begun = text_of(turns.pop()) if turns and turns[-1]["role"] == "assistant" else ""
        turns.append({"role": "assistant", "content": begun + example.reply})
    system = own[:1] if own[0]["role"] == "system" else []
    return [*system, *turns, *own[len(system) :]]
