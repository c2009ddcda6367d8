"""The tasks as the routes run them: they refuse huge texts early, and give Python objects."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from prefixscore._errors import RowError
from prefixscore._model import Model
from prefixscore._table.task import Row
from prefixscore.tasks._decide.answers import DecideRequest, decide_requests
from prefixscore.tasks._decide.task import DecideTask
from prefixscore.tasks._score.ranking import ScoreRequest
from prefixscore.tasks._score.results import score_requests
from prefixscore.tasks._score.task import ScoreTask

TEXTS = "texts"
"""The key under which a route lists all of a row's texts."""

_ALWAYS_TOKENISED = 1 << 17  # characters


class ServedScores(ScoreTask):
    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[ScoreRequest | RowError]:
        return super().prepare(model, (_checked(model, row) for row in rows))

    def run(self, model: Model, rows: Sequence[ScoreRequest]) -> Any:
        return score_requests(model, rows)


class ServedDecisions(DecideTask):
    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[DecideRequest | RowError]:
        return super().prepare(model, (_checked(model, row) for row in rows))

    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Any:
        return decide_requests(model, rows)


def _checked(model: Model, row: Row) -> Row:
    """Refuse a huge text by its opening: tokenising megabytes takes seconds, and gigabytes."""
    context = model.limits.context
    if context is None:
        return row
    size = max(_ALWAYS_TOKENISED, 16 * context)
    for text in row.get(TEXTS, ()):
        if isinstance(text, str) and len(text) > size:
            [tokens] = model.tokenizer.encode([text[:size]])
            if len(tokens) > 2 * context:
                raise RowError(
                    f"too long: a text has {len(tokens)} tokens in its first {size} characters, "
                    f"but the model's context is {context}"
                )
    return row
