"""The pairs task: does the model prefer the chosen reply to the rejected one?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile, tee
from os.path import commonprefix
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.paths import Fan, joint_cost
from prefixscore._errors import NOT_FINITE, RowError, each, or_raise
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text, is_absent
from prefixscore._table.chat_task import TOOLS, ChatTask
from prefixscore._table.gold import accuracy_metrics, accuracy_text
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.conversation import render_conversation
from prefixscore._text.messages import Message, holds_messages, parse_messages
from prefixscore._text.rule import EncodedRow, TextRow

_SIDES = ("chosen", "rejected")
_PROMPT = "prompt"


@dataclass(frozen=True, slots=True)
class Pair:
    fans: list[Fan]
    """Together they hold two paths."""
    reply_tokens: list[int]
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)


@dataclass(frozen=True, kw_only=True)
class PairsTask(ChatTask[Pair]):
    """Adds both replies' scores and tokens, and their `margin`, to rows of a preference."""

    name = "pairs"

    prompt_column: str | None = option(
        None, help="Default: prompt if there is one, else the start that the two have in common."
    )
    chosen_column: str = option("chosen", help="The column that holds the better reply.")
    rejected_column: str = option("rejected", help="The column that holds the worse reply.")
    chat: bool = option(False, help="Take plain texts as a user's message and the replies to it.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")

    def required_columns(self) -> list[tuple[str, ...]]:
        names = self.prompt_column, self.chosen_column, self.rejected_column
        return [(name,) for name in names if name]

    def optional_columns(self) -> list[str]:
        return [self.prompt_column or _PROMPT, TOOLS]

    def prompt_columns(self) -> list[str]:
        return [TOOLS, self.prompt_column or _PROMPT, self.chosen_column]

    def result_fields(self) -> list[pa.Field]:
        figures = dict.fromkeys(["chosen_score", "rejected_score", "margin"], pa.float64())
        return list(pa.schema(figures | {f"{side}_tokens": pa.int32() for side in _SIDES}))

    def check(self, model: Model) -> None:
        if not model.is_classifier:
            super().check(model)
        if flags := self._chat_flags("chat"):
            self._check_template(model, flags[0])

    def load(self, model: Model) -> None:
        _ = model.classifier if model.is_classifier else model.engine

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Pair | RowError]:
        rows, again = tee(rows)
        texts = each(lambda row: self._texts(model, row), rows)
        cut = self.truncate is not None
        encoded = rule.encode_for_model(model.tokenizer, texts, model.limits, cut=cut)
        return each(lambda both: self._pair(model, *both), zip(again, encoded, strict=True))

    def run(self, model: Model, rows: Sequence[Pair]) -> Iterator[Result | RowError]:
        fans = [fan for row in rows for fan in row.fans]
        values = (
            model.classifier(fans) if model.is_classifier else model.engine.score(fans).totals()
        )
        return each(partial(_as_row, model), zip(rows, values.reshape(-1, 2), strict=True))

    def cost(self, rows: Sequence[Pair]) -> int:
        return joint_cost([fan for row in rows for fan in row.fans])

    def tally(self, table: pa.Table) -> Counter[str]:
        margins = table[self.column_prefix + "margin"].to_numpy()
        counts = {"pairs": len(margins), "wins": (margins > 0).sum(), "ties": (margins == 0).sum()}
        return Counter({name: int(count) for name, count in counts.items()})

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return accuracy_metrics(totals["wins"], totals["pairs"])

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        if not totals["pairs"]:
            return []
        ties = f", and {totals['ties']:,} tie" if totals["ties"] else ""
        return [("Chosen wins", accuracy_text(totals["wins"], totals["pairs"]) + ties)]

    def _cells(self, row: Row) -> tuple[object, object, object]:
        prompt = row.get(self.prompt_column or _PROMPT)
        return prompt, row[self.chosen_column], row[self.rejected_column]

    def _is_chat(self, row: Row) -> bool:
        return self.chat or any(map(holds_messages, self._cells(row)))

    def _texts(self, model: Model, row: Row) -> TextRow:
        prompt, *sides = self._cells(row)
        if self._is_chat(row):
            return self._rendered(model, prompt, sides, row.get(TOOLS))
        if flags := self._chat_flags():
            raise RowError(f"not a chat: {flags[0]} needs messages, or --chat")
        texts = tuple(map(as_text, sides, _SIDES))
        if not is_absent(prompt):
            return TextRow(as_text(prompt, _PROMPT), texts)
        start = commonprefix(texts).removesuffix(" ")  # the space belongs to the next word
        doubts = (
            () if start else ("no prompt: the row has none, and the two replies share no start",)
        )
        return TextRow(start, tuple(text[len(start) :] for text in texts), doubts)

    def _rendered(
        self, model: Model, prompt: object, sides: list[object], tools: object
    ) -> TextRow:
        if not self._has_template(model):
            raise RowError(
                "no chat template: the row has messages, so name one with --chat-template"
            )
        chat = self._chat(model)
        talks = [chat.messages(_whole(prompt, *side)) for side in zip(sides, _SIDES, strict=True)]
        alike = takewhile(lambda pair: pair[0] == pair[1], zip(*talks, strict=False))
        first = min(len(list(alike)), *(len(talk) - 1 for talk in talks))
        if not first or any(talk[first]["role"] != "assistant" for talk in talks):
            raise RowError(
                "bad pair: the two must share a prompt, and part at an assistant's reply"
            )
        wholes = [render_conversation(chat, talk, tools) for talk in talks]
        start = commonprefix([whole.text[: whole.replies[first][0]] for whole in wholes])
        return TextRow(start, tuple(w.text[len(start) :] for w in wholes), chat.unused(tools))

    def _pair(self, model: Model, row: Row, outcome: EncodedRow | RowError) -> Pair:
        if isinstance(outcome, RowError) and str(outcome).startswith("empty candidates"):
            raise RowError("empty reply: neither has any tokens")
        encoded = or_raise(outcome)
        if len(empty := np.flatnonzero(encoded.starts == rule.NO_START)):
            raise RowError(f"empty reply: the {_SIDES[empty[0]]} one has no tokens")
        pair = Pair([encoded.fan], encoded.fan.branches.lengths.tolist(), encoded.warnings)
        if not model.is_classifier:
            return pair
        # A reward model reads just what its tokenizer gives: no borrowed BOS, and any EOS.
        paths = encoded.fan.paths()
        if encoded.borrowed_opener:
            paths = [path[1:] for path in paths]
        if not self._is_chat(row):
            paths = [np.append(path, model.tokenizer.closing) for path in paths]
        return replace(pair, fans=model.classified(paths))


def _whole(prompt: object, side: object, name: str) -> list[Message]:
    """One side's conversation. A side that does not open with a reply holds the prompt itself."""
    if holds_messages(side):
        own = parse_messages(side)
    else:
        own = [{"role": "assistant", "content": as_text(side, name)}]
    if own[0]["role"] != "assistant" or is_absent(prompt):
        return own
    return [*parse_messages(prompt), *own]


def _as_row(model: Model, scored: tuple[Pair, np.ndarray]) -> Result:
    pair, (chosen, rejected) = scored
    if not np.isfinite(chosen - rejected):
        raise RowError(f"non-finite score: {NOT_FINITE}")
    tokens = {f"{side}_tokens": n for side, n in zip(_SIDES, pair.reply_tokens, strict=True)}
    scores = {"chosen_score": chosen, "rejected_score": rejected, "margin": chosen - rejected}
    drift = model.drift
    errors = model.classifier.drift if model.is_classifier else drift.of_totals(pair.reply_tokens)
    return {**scores, **tokens, "warnings": pair.warnings + drift.close_call(scored[1], errors)}
