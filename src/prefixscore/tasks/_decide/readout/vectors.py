"""What a readout takes from the model. A change here needs a new head format."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.pictures import numbered
from prefixscore._engine.trie.ragged import Ragged, common_prefix
from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore.tasks._decide.prompts import STATE_MARK, checked_fan, marked_state
from prefixscore.tasks._decide.questions import Question, State
from prefixscore.tasks._decide.readout.spec import Readout

# Early layers know a text's words, and late ones what it is about.
_TAPS = 0, 0.25, 0.8
LAYERS = {"state": 6, "end": 3}
"""A state has its tokens' mean in each layer, and their maximum in the first two, which keeps a
telling word from being averaged away. At a question's end the first layer knows too little."""
_READ_AT_ONCE = 8192  # tokens, each of which takes four hidden states

Vectors = dict[str, np.ndarray]
"""For one question: [1 or options, layers, hidden] under the name of each block."""


class _StateFan(Fan):
    """Its one branch is the state, whose tokens are averaged."""


def readout_fans(
    model: Model, state: State, questions: Sequence[Question], readouts: Sequence[Readout]
) -> list[Fan]:
    """The state if any readout averages it, and then each question whose end is read."""
    tokenizer, fans = model.tokenizer, list[Fan]()
    text, pictures = state.text, list[Any]()
    if any(file.mark in question.text for file in state.images for question in questions):
        raise RowError("bad question: with a head, only the state can have an image")
    if state.images:
        text, pictures = model.album.written_out(text, {file.mark: file for file in state.images})
    tokens = tokenizer.with_bos(marked_state(model, text, questions))
    tokens = numbered(tokens, pictures) if pictures else tokens
    if any("state" in readout.blocks for readout in readouts):
        # The mark is no part of the mean: a first token's hidden states dwarf all others.
        mark = tokenizer.with_bos(*tokenizer.encode([STATE_MARK]))
        start = min(max(common_prefix(mark, tokens), 1), len(tokens) - 1)
        fans.append(checked_fan(model, _StateFan.of_path(tokens, start, pictures), questions[0]))
    for question, readout in zip(questions, readouts, strict=True):
        if "end" not in readout.blocks:
            continue
        stem, endings = tokens, tokenizer.encode([f"\n[QUESTION] {question.text}"])
        if readout.is_ranker:
            stem = np.concatenate([tokens, *endings])
            endings = tokenizer.encode([f"\n[CANDIDATE] {text}" for text in question.descriptions])
        fans.append(checked_fan(model, Fan(stem, Ragged.of(endings), pictures=pictures), question))
    return fans


def read_fans(model: Model, rows: Iterable[Sequence[Fan]]) -> Iterator[list[np.ndarray]]:
    """For each row, a flat vector for each of its fans. A row's fans share one forest."""
    most, waiting, tokens = max(model.engine.pass_tokens, _READ_AT_ONCE), [], 0
    for fans in rows:
        waiting.append(fans)
        if (tokens := tokens + sum(len(fan.branches.values) for fan in fans)) >= most:
            yield from _read(model, waiting)
            waiting, tokens = [], 0
    yield from _read(model, waiting)


def vectors_of(
    flat: Iterator[np.ndarray], questions: Sequence[Question], readouts: Sequence[Readout]
) -> list[Vectors]:
    """Takes from `flat` what the fans of `readout_fans` gave, and shares it among the questions."""
    state = next(flat) if any("state" in readout.blocks for readout in readouts) else np.empty(0)
    return [
        {
            name: (state if name == "state" else next(flat)).reshape(
                len(question.descriptions) if readout.is_ranker else 1, LAYERS[name], -1
            )
            for name in readout.blocks
        }
        for question, readout in zip(questions, readouts, strict=True)
    ]


def _read(model: Model, rows: list[Sequence[Fan]]) -> Iterator[list[np.ndarray]]:
    fans = [fan for row in rows for fan in row]
    ends = np.cumsum([len(fan.branches.values) for fan in fans], dtype=np.int64)
    states = np.split(model.engine.layer_states(fans, _TAPS).numpy(), ends) if fans else []
    found = map(_reduced, fans, states)
    return (list(islice(found, len(row))) for row in rows)


def _reduced(fan: Fan, states: np.ndarray) -> np.ndarray:
    if isinstance(fan, _StateFan):
        with np.errstate(invalid="ignore"):  # a row that overflows fails later
            pooled = states.mean(0, np.float64), states[:, :2].max(0)
        return np.vstack(pooled, dtype=np.float32).ravel()
    return states[fan.branches.offsets[1:] - 1, -LAYERS["end"] :].ravel()
