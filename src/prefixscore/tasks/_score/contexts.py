"""`--context`: the prompts compete, and the one continuation follows each of them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from prefixscore._errors import RowError, UsageError, each, or_raise
from prefixscore._labels.asking.examples import Example
from prefixscore._labels.asking.letters import Order
from prefixscore._labels.asking.orders import Asked
from prefixscore._model import Model
from prefixscore._options import flag
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.image_task import Marked
from prefixscore._table.results import as_rows
from prefixscore._table.task import Result, Row
from prefixscore._text.template import Template
from prefixscore.tasks._score.posing import Wording
from prefixscore.tasks._score.ranking import ScoreRequest, rank_requests

_BLANK = re.compile("_+")
_SIDES = "before", "after"
_OF_CANDIDATES = "template", "letters", "normalize", "top_k"


@dataclass(frozen=True)
class ContextWording(Wording):
    """Its candidates are the contexts. It puts each to the model as an order of its own."""

    context: Sequence[str]
    candidate: Sequence[str]
    blank_column: str | None

    @staticmethod
    def of(task: Any) -> "ContextWording":
        options = {own.name: getattr(task, own.name) for own in fields(ContextWording)}
        return replace(ContextWording(**options), template="")  # no prompt comes from a column

    @cached_property
    def _templates(self) -> list[Template]:
        """The contexts', and last the continuation's."""
        return [Template(text, may_be_fixed=True) for text in (*self.context, *self.candidate)]

    @cached_property
    def prompt_columns(self) -> list[str]:
        names = [name for template in self._templates for name in template.columns]
        if self.blank_column and not set(_SIDES) & set(names):
            raise UsageError("--blank-column gives {before} and {after}, and no template has them")
        sides = dict.fromkeys(_SIDES, self.blank_column) if self.blank_column else {}
        return list(dict.fromkeys(sides.get(name, name) for name in names))

    def contexts(self, row: Row) -> list[str]:
        cells = self._cells(row)
        for number, template in enumerate(self._templates[:-1]):
            if template.columns and all(is_absent(cells.get(name)) for name in template.columns):
                raise RowError(f"blank context: every field of context {number} is blank")
        return [template.render(cells) for template in self._templates[:-1]]

    def solved(self, marked: Marked, candidates: list[Any], right: int) -> Example:
        return super().solved(marked, [candidates[right]], 0)

    def _orders(self, row: Row, texts: tuple[str, ...]) -> list[Order]:
        continuation = self._templates[-1].render(self._cells(row))
        return [Order(text, (continuation,)) for text in texts]

    def _prompt(self, row: Row, order: Order) -> Any:
        return order.listing

    def _cells(self, row: Row) -> Row:
        if not self.blank_column:
            return row
        sides = _BLANK.split(as_text(row[self.blank_column], self.blank_column))
        if len(sides) != 2:
            raise RowError(f"bad blank: {self.blank_column!r} has {len(sides) - 1}, and not one _")
        return {**row, "before": sides[0], "after": sides[1].strip()}


def check_contexts(task: Any) -> None:
    """Refuse the flags of a `ScoreTask` that would mean nothing."""
    if task.context is None:
        if task.blank_column:
            raise UsageError("--blank-column needs --context")
        return
    if isinstance(task.context, str) or len(task.context) < 2:
        raise UsageError("give --context twice or more; a single prompt is a --template")
    if len(task.candidate or ()) != 1:
        raise UsageError("--context needs exactly one --candidate, which follows every context")
    unused = [name for name in _OF_CANDIDATES if getattr(task, name) not in (None, False)]
    unused += ["baseline"] * task.has_baseline
    unused += ["prompt_column"] * (task.prompt_column != type(task).prompt_column)
    if unused:
        raise UsageError(f"{flag(unused[0])} cannot be used with --context")


def rank_contexts(model: Model, requests: Sequence[ScoreRequest]) -> Iterator[Result | RowError]:
    """All the contexts go into one forest, so a start that they have in common is computed once."""
    alone = [
        replace(request, question=Asked([order]), labels=())
        for request in requests
        for order in request.question.orders
    ]
    found = iter(as_rows(rank_requests(model, alone)))

    def result(request: ScoreRequest) -> Result:
        own = list(map(or_raise, list(islice(found, len(request.question.orders)))))
        scores = [row["scores"][0] for row in own]
        totals, counts = np.array([[s["log_prob"], s["num_tokens"]] for s in scores]).T
        shares, best = np.exp(totals - np.logaddexp.reduce(totals)).tolist(), int(totals.argmax())
        warnings = dict.fromkeys(text for row in own for text in row["warnings"])
        return {
            "scores": [s | {"probability": p} for s, p in zip(scores, shares, strict=True)],
            "best": best,
            "best_candidate": request.labels[best],
            "warnings": [*warnings, *model.drift.close_call(totals, model.drift.of_totals(counts))],
        }

    return each(result, requests)
