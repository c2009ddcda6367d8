"""The first rows as the model will see them. It loads no weights, and writes nothing."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from prefixscore._batch.store.summary import Line
from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RowError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore._model import Model
from prefixscore._table.run import prepared_rows
from prefixscore._table.task import Task
from prefixscore._text.escapes import quoted
from prefixscore._text.spelling import Speller
from prefixscore.tasks._audio.sample import AudioSample

_ROWS, _CANDIDATES, _CHARACTERS = 3, 8, 1200


def preview(source: str, model: Model, task: Task[Any], options: InputOptions) -> Iterator[Line]:
    """Labelled lines. A scored token stands between the marks ⟦ and ⟧."""
    options = replace(options, limit=options.limit or _ROWS)
    inputs = scan_inputs(parse_location(source), task, options=options)
    task = task.for_columns(inputs.schema.names)
    task.check(model)
    rows = prepared_rows(task, model, RowReader(inputs).read(range(inputs.rows)))
    for number, row in enumerate(rows):
        index, place = inputs.locate(number)
        yield f"Row {place}", str(inputs.files[index].file.location)
        if isinstance(row, RowError):
            yield "  Error", str(row)
            continue
        yield from _shown(model.tokenizer.speller, row)
        yield from (("  Warning", text) for text in getattr(row, "warnings", ()))


def _shown(speller: Speller, row: Any) -> Iterator[Line]:
    if isinstance(row, AudioSample):
        yield "  Text", _quoted(speller.spell(row.input_ids[0, ~row.audio_mask].tolist()))
        yield "  Audio", f"{row.audio_mask.sum()} frames, {(row.labels >= 0).sum()} cells masked"
    elif hasattr(row, "labelled"):
        texts = zip(speller.spell(row.tokens.tolist()), row.labelled, strict=True)
        pieces = [_marked(text) if scored else text for text, scored in texts]
        yield "  Sample", f"{_quoted(pieces)} ({len(pieces)} tokens)"
    else:
        for fan in islice(row.fans, _CANDIDATES):
            yield from _fan(speller, fan)


def _fan(speller: Speller, fan: Fan) -> Iterator[Line]:
    stem = fan.stem.tolist()
    yield "  Prompt", f"{_quoted(speller.spell(stem))} ({len(stem)} tokens)"
    for branch in islice(fan.branches, _CANDIDATES):
        yield "  Scored", _quoted(list(map(_marked, speller.spell(branch.tolist(), stem))))
    if (more := len(fan.branches) - _CANDIDATES) > 0:
        yield "", f"and {more} more"


def _marked(token: str) -> str:
    return f"⟦{token}⟧"


def _quoted(pieces: list[str]) -> str:
    text, half = "".join(pieces), _CHARACTERS // 2
    ends = [text] if len(text) <= _CHARACTERS else [text[:half], text[-half:]]
    return " ... ".join(map(quoted, ends))
