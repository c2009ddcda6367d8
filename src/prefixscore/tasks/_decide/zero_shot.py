"""Answers with no head: what the model is asked, and how its scores become a distribution."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from prefixscore._engine.trie.fans import branch_counts
from prefixscore._errors import UsageError
from prefixscore._labels.asking.baseline import BLANK, NO_CONTENT, NONE, baseline_totals
from prefixscore._labels.asking.examples import (
    Draw,
    Example,
    Offers,
    after_examples,
    after_turns,
    digest,
)
from prefixscore._labels.asking.letters import OPTIONS, Order, gap_after, lettered
from prefixscore._labels.asking.orders import Asked, Posed, consistency, score_orders
from prefixscore._model import Model
from prefixscore._text.chat import Slot
from prefixscore._text.nesting import separate_totals
from prefixscore._text.rule import NO_START, TextRow
from prefixscore._text.template import Template
from prefixscore.tasks._decide.questions import Question

SlotAfter = Callable[[object], Slot]
"""Puts a message, or a list of them, through the chat template."""

_IN_A_CHAT = "{state}\n\nQuestion: {question}"
_PLAIN, _CUE = 'Text: "{state}"\nQuestion: {question}', "\nAnswer:"
# A base model answers in sentences unless it is shown otherwise, and then finds any label unlikely.
_PRIMER = (
    'Text: "The train to Leeds left an hour late."\n'
    "Question: What is the topic?\nAnswer: late train\n\n"
    'Text: "Could you send me the recipe for that soup?"\n'
    "Question: What is asked for?\nAnswer: soup recipe\n\n"
)


@dataclass(frozen=True)
class Wording:
    """Its fields are the task's options of the same names."""

    template: str | None
    list_options: bool
    letters: bool
    rotations: Any
    baseline: str | None

    def check(self) -> None:
        if self.list_options and (self.letters or self.template is not None):
            other = "--letters" if self.letters else "a template, where {options} lists them"
            raise UsageError(f"--list-options cannot be used with {other}")
        needed, named = ["state", "question", *[OPTIONS] * self.letters], self._template.columns
        if unknown := [name for name in named if name not in (*needed, OPTIONS)]:
            raise UsageError(
                f"the template has {{{unknown[0]}}}, but its fields are {{state}}, {{question}} "
                "and {options}"
            )
        if missing := [name for name in needed if name not in named]:
            raise UsageError(f"the template has no {{{missing[0]}}}, so the model would not see it")

    @cached_property
    def _template(self) -> Template:
        """For a model that does not chat."""
        if self.template is not None:
            return Template(self.template, may_be_fixed=True)
        return Template(_PLAIN + self._listing + _CUE)

    @cached_property
    def _message(self) -> Template:
        return Template(_IN_A_CHAT + self._listing) if self.template is None else self._template

    @property
    def _listing(self) -> str:
        return "\nOptions:\n{options}" if self.list_options else "\n{options}" * self.letters

    def posed(
        self, state: str, own: Offers, part: Question, draw: Draw | None, chat: SlotAfter | None
    ) -> Posed:
        examples, warnings = draw.before(own) if draw else ([], ())
        # Raw totals favour a reply over any that it starts, as "no" does "no idea", so each is
        # ended. A baseline removes that bias, and then the ending only adds noise.
        ends = self.baseline == NONE and not self.letters

        def after(state: str, order: Order) -> TextRow:
            cells = _cells(state, part, order)
            if chat:
                turns = [replace(one, prompt=self._as_turn(one.prompt)) for one in examples]
                slot = chat(after_turns(turns, self._as_turn(cells)))
                end = (slot.end.rstrip() or "\n") * ends
                replies = tuple(reply + end for reply in order.replies)
                return TextRow(slot.prompt, replies, warnings, pictures=slot.pictures)
            prompt = self._template.render(cells)
            replies = tuple(gap_after(prompt) + reply + "\n" * ends for reply in order.replies)
            primer = "" if draw or self.letters or self.template is not None else _PRIMER
            solved = list(map(self._as_text, examples))
            return TextRow(primer + after_examples(solved, prompt), replies, warnings)

        orders = self._orders(part)
        blank = [after(NO_CONTENT, order) for order in orders if self.baseline in (None, BLANK)]
        return Posed([after(state, order) for order in orders], blank)

    def solved(self, state: str, whole: Question, part: Question, right: int) -> Example:
        order = self._orders(part)[0]
        cells, about = _cells(state, part, order), digest(state, whole.text)
        return Example(cells, order.replies[right], part.replies[right], about)

    def _orders(self, question: Question) -> list[Order]:
        lines = [text.replace("\r", "\\r").replace("\n", "\\n") for text in question.replies]
        if self.letters:
            return lettered(lines, None if question.type == "score" else self.rotations)
        listed = sorted(lines) if question.type == "choice" else lines
        return [Order("\n".join(f"- {line}" for line in listed), tuple(lines))]

    def _as_turn(self, cells: dict[str, str]) -> list[dict[str, str]]:
        return [{"role": "user", "content": self._message.render(cells)}]

    def _as_text(self, example: Example) -> Example:
        prompt = self._template.render(example.prompt)
        return replace(example, prompt=prompt, reply=gap_after(prompt) + example.reply)


def offers_of(state: str, questions: Sequence[Question]) -> Offers:
    offers = defaultdict[str, set[str]](set)
    for question in questions:
        offers[digest(state, question.text)].update(question.parts()[0].replies)
    return offers


def _cells(state: str, question: Question, order: Order) -> dict[str, str]:
    return {"state": state, "question": question.text, OPTIONS: order.listing}


class Found(NamedTuple):
    distribution: list[float]
    """It is NaN if the model failed."""
    errors: np.ndarray | float
    """How far half precision may have moved each logit."""
    consistency: float = 1.0


def zero_shot_answers(model: Model, asked: Sequence[Asked]) -> list[Found]:
    if not asked:
        return []
    baselines = baseline_totals(model, asked)
    scores, by_order = score_orders(model, asked)
    fans = [one.row.fan for one in asked]
    ends = np.cumsum(branch_counts(fans))
    totals, events = np.split(scores.totals(), ends), np.split(separate_totals(fans, scores), ends)

    def found(number: int) -> Found:
        row, baseline = asked[number].row, baselines[number]
        lengths, orders = row.fan.branches.lengths, by_order.get(number)
        logits, errors = events[number], model.drift.of_totals(lengths)
        if baseline is not None:
            # Each token adds its own noise, so a long option would win or lose by too much.
            tokens = np.mean([order.fan.branches.lengths for order in asked[number].orders], 0)
            scale = 2 / (tokens + 1)
            logits, errors = (totals[number] - baseline.mean(0)) * scale, errors * scale
            if orders is not None:
                orders, baseline = orders * scale, baseline * scale
        if not np.isfinite(logits).all():
            return Found([np.nan], errors, np.nan)
        shares = np.zeros(len(row.starts))
        shares[row.starts != NO_START] = np.exp(logits - np.logaddexp.reduce(logits))
        return Found(shares.tolist(), errors, consistency(orders, baseline))

    with np.errstate(invalid="ignore"):
        return list(map(found, range(len(asked))))
