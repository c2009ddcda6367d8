"""The first rows as the model will see them. It loads no weights, and writes nothing."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from prefixscore._batch.store.summary import Line
from prefixscore._engine.trie.fans import Fan
from prefixscore._errors import RowError
from prefixscore._inputs.images import with_folders
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore._labels.asking.baseline import SAMPLE
from prefixscore._labels.asking.sampled import MOST_ROWS
from prefixscore._model import Model
from prefixscore._table.run import prepared_rows
from prefixscore._table.task import Task
from prefixscore._text.escapes import quoted
from prefixscore._text.spelling import IMAGE, Speller
from prefixscore.tasks._audio.sample import AudioSample

_ROWS, _CANDIDATES, _CHARACTERS, _SHARED_TOKENS = 3, 8, 1200, 8


def preview(source: str, model: Model, task: Task[Any], options: InputOptions) -> Iterator[Line]:
    """Labelled lines. A scored token stands between the marks ⟦ and ⟧."""
    shown = options.limit or _ROWS
    options = options if options.sample else replace(options, limit=shown)
    inputs = scan_inputs(parse_location(source), task, options=options)
    task = with_folders(task.for_columns(inputs.schema.names), inputs)
    task.check(model)
    table = RowReader(inputs).read(range(min(shown, inputs.rows)))
    places = table[inputs.schema.names[-2]].to_pylist()
    if getattr(task, "baseline", None) == SAMPLE:
        yield (
            "Baseline",
            f"each label's mean over up to {MOST_ROWS} rows, measured as the job starts",
        )
    whole = bool(getattr(task, "examples", None))  # one prompt shows them all
    for number, row in enumerate(prepared_rows(task, model, table)):
        yield f"Row {places[number]}", str(inputs.files[inputs.locate(number)[0]].file.location)
        if isinstance(row, RowError):
            yield "  Error", str(row)
            continue
        yield from _shown(model.tokenizer.speller, row, whole=whole)
        whole = False
        yield from (("  Warning", text) for text in getattr(row, "warnings", ()))


def _shown(speller: Speller, row: Any, *, whole: bool) -> Iterator[Line]:
    if isinstance(row, AudioSample):
        yield "  Text", _quoted(speller.spell(row.input_ids[0, ~row.audio_mask].tolist()))
        yield "  Audio", f"{row.audio_mask.sum()} frames, {(row.labels >= 0).sum()} cells masked"
    elif hasattr(row, "labelled"):
        texts = zip(speller.spell(row.tokens.tolist()), row.labelled, strict=True)
        pieces = [_marked(text) if scored else text for text, scored in texts]
        yield "  Sample", f"{_quoted(pieces)} ({len(pieces)} tokens)"
    elif asked := getattr(row, "asked", None):
        for question in islice(asked, _CANDIDATES):
            yield from _fan(speller, question.row.fan, whole=whole)
            for number, order in enumerate(question.orders[1:_CANDIDATES], 2):
                name = f"Order {number}" if row.rotates else "Prompt"
                yield from _fan(speller, order.fan, name, after=question.row.fan)
            for fan in question.baselines[:1]:
                yield from islice(_fan(speller, fan, "Baseline", after=question.row.fan), 1)
    else:
        for fan in islice(row.fans, _CANDIDATES):
            yield from _fan(speller, fan)


def _fan(
    speller: Speller, fan: Fan, name: str = "Prompt", after: Fan | None = None, whole: bool = False
) -> Iterator[Line]:
    """What it shares with the fan that it comes `after` is left out, unless that is short."""
    stem = fan.stem.tolist()
    shared = len(stem) - fan.new_stem([after] if after else [])
    skipped = shared - _SHARED_TOKENS if shared > 4 * _SHARED_TOKENS else 0
    pieces = speller.spell(stem)[skipped:]
    text = quoted(_joined(pieces)) if whole else _quoted(pieces)
    yield f"  {name}", f"{'... ' * bool(skipped)}{text} ({len(stem)} tokens)"
    for branch in islice(fan.branches, _CANDIDATES):
        yield "  Scored", _quoted(list(map(_marked, speller.spell(branch.tolist(), stem))))
    if (more := len(fan.branches) - _CANDIDATES) > 0:
        yield "", f"and {more} more"


def _marked(token: str) -> str:
    return f"⟦{token}⟧"


def _joined(pieces: list[str]) -> str:
    return re.sub(f"{IMAGE}{{2,}}", lambda run: f"⟨image: {len(run[0])} tokens⟩", "".join(pieces))


def _quoted(pieces: list[str]) -> str:
    text, half = _joined(pieces), _CHARACTERS // 2
    ends = [text] if len(text) <= _CHARACTERS else [text[:half], text[-half:]]
    return " ... ".join(map(quoted, ends))
