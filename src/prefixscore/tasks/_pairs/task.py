"""The pairs task: does the model prefer the chosen reply to the rejected one?"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import tee
from typing import Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.ragged import common_prefix
from prefixscore._errors import RowError, check_finite, each, or_raise
from prefixscore._labels.metrics import accuracy_metrics, accuracy_text
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.dialogue import BACKGROUND, INPUT, MEDIA
from prefixscore._table.image_task import ImageTask
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore.tasks._pairs.layout import PROMPTS, SIDES, Preference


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
class PairsTask(ImageTask[Pair]):
    """Adds both replies' scores and tokens, and their `margin`, to rows of a preference."""

    name = "pairs"
    _takes_classifier = True

    prompt_column: str | None = option(
        None, help="Default: prompt, instruction or the like, else the replies' common start."
    )
    chosen_column: str = option("chosen", help="The column that holds the better reply.")
    rejected_column: str = option("rejected", help="The column that holds the worse reply.")
    chat: bool = option(False, help="Take plain texts as a user's message and the replies to it.")
    no_end_turn: bool = option(False, help="Do not end a reply with EOS, or a message's turn.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")

    def required_columns(self) -> list[tuple[str, ...]]:
        names = self.prompt_column, self.chosen_column, self.rejected_column
        return [(name,) for name in (*names, *self._image_columns) if name]

    def optional_columns(self) -> list[str]:
        return [*super().optional_columns(), *self._prompt_columns, *BACKGROUND, *MEDIA]

    def message_columns(self) -> list[str]:
        return [*self._prompt_columns, self.chosen_column, self.rejected_column]

    def prompt_columns(self) -> list[str]:
        return [*BACKGROUND, *self._image_columns, *self._prompt_columns, self.chosen_column]

    def result_fields(self) -> list[pa.Field]:
        figures = dict.fromkeys(["chosen_score", "rejected_score", "margin"], pa.float64())
        return list(pa.schema(figures | {f"{side}_tokens": pa.int32() for side in SIDES}))

    def check(self, model: Model) -> None:
        super().check(model)
        if flags := self._chat_flags("chat"):
            self._check_template(model, flags[0])

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Pair | RowError]:
        sides = self.chosen_column, self.rejected_column

        def preference(row: Row) -> Preference:
            return Preference.of(self.marked(row), self.prompt_column, sides, self._image_columns)

        read, again = tee(each(preference, rows))
        texts = each(partial(self._texts, model), read)
        cut = self.truncate is not None
        encoded = rule.encode_for_model(model.tokenizer, texts, model.limits, cut=cut)
        return each(partial(self._pair, model), again, encoded)

    def run(self, model: Model, rows: Sequence[Pair]) -> Iterator[Result | RowError]:
        fans = [fan for row in rows for fan in row.fans]
        is_reward = model.kind.is_classifier
        values = model.classifier(fans) if is_reward else model.engine.score(fans).totals()
        return each(partial(_as_row, model), rows, values.reshape(-1, 2))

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

    @property
    def _prompt_columns(self) -> list[str]:
        return [self.prompt_column, INPUT] if self.prompt_column else list(PROMPTS)

    def _is_chat(self, model: Model, row: Preference) -> bool:
        return self.chat or row.has_messages or (row.is_instruction and self._has_template(model))

    def _texts(self, model: Model, row: Preference) -> TextRow:
        if self._is_chat(model, row):
            if not self._has_template(model):
                raise RowError(
                    "no chat template: the row has messages, so name one with --chat-template"
                )
            texts = row.as_chat(self._chat_about(model, row.images), end_turn=not self.no_end_turn)
        elif flags := self._chat_flags():
            raise RowError(f"not a chat: {flags[0]} needs messages, or --chat")
        elif (end := "" if self.no_end_turn else model.tokenizer.hf.eos_token) is None:
            raise RowError("no EOS: the tokenizer has none to end a reply with; use --no-end-turn")
        else:
            texts = row.as_text(end)
        return _with_no_empty_reply(texts) if model.kind.is_classifier else texts

    def _pair(self, model: Model, row: Preference, outcome: EncodedRow | RowError) -> Pair:
        if isinstance(outcome, RowError) and str(outcome).startswith("empty candidates"):
            raise RowError("empty reply: neither has any tokens")
        encoded = or_raise(outcome)
        if len(empty := np.flatnonzero(encoded.starts == rule.NO_START)):
            raise RowError(f"empty reply: the {SIDES[empty[0]]} one has no tokens")
        pair = Pair([encoded.fan], encoded.fan.branches.lengths.tolist(), encoded.warnings)
        if not model.kind.is_classifier:
            return pair
        # A reward model gets no borrowed BOS, and the tokenizer's own closing tokens once.
        paths, closing = encoded.fan.paths(), model.tokenizer.closing
        if encoded.borrowed_opener:
            paths = [path[1:] for path in paths]
        if not self._is_chat(model, row):
            paths = [np.append(p, closing[common_prefix(p[-1:], closing) :]) for p in paths]
        return replace(pair, fans=model.classified(paths, encoded.fan.pictures))


def _with_no_empty_reply(texts: TextRow) -> TextRow:
    """A reward is for the whole text, so the prompt may lend the replies its last character."""
    if all(reply.strip() for reply in texts.candidates):
        return texts
    prompt = texts.prompt.rstrip()[:-1]
    replies = tuple(texts.prompt[len(prompt) :] + reply for reply in texts.candidates)
    return replace(texts, prompt=prompt, candidates=replies)


def _as_row(model: Model, pair: Pair, values: np.ndarray) -> Result:
    check_finite(values)
    chosen, rejected = values
    tokens = {f"{side}_tokens": n for side, n in zip(SIDES, pair.reply_tokens, strict=True)}
    scores = {"chosen_score": chosen, "rejected_score": rejected, "margin": chosen - rejected}
    drift, is_reward = model.drift, model.kind.is_classifier
    errors = model.classifier.drift if is_reward else drift.of_totals(pair.reply_tokens)
    return {**scores, **tokens, "warnings": pair.warnings + drift.close_call(values, errors)}
