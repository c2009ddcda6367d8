"""The score task: how likely is each candidate after the prompt?"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from numbers import Integral
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.paths import joint_cost
from prefixscore._engine.ragged import Tokens
from prefixscore._errors import RowError, UsageError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.rows import parse_list, read_rows
from prefixscore._table.task import Row, Task
from prefixscore._text import rule
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore._text.template import Template
from prefixscore.tasks._score.ranking import Normalize, ScoreRequest, rank_requests, score_type


@dataclass(frozen=True, kw_only=True)
class ScoreTask(Task[ScoreRequest]):
    """Adds `scores` and `best` to rows of a prompt and its candidates."""

    name = "score"

    prompt_column: str = option("prompt", help="The column that holds the prompt.")
    candidates_column: str = option("candidates", help="The column that holds the candidates.")
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    candidates: Sequence[str] | None = field(default=None)
    """The same candidates for every row, in place of a column."""
    candidate_prefix: str = option("", help="Text before each candidate, such as a space.")
    candidate_suffix: str = option("", help="Text after each candidate, such as an end token.")
    chat: bool = option(False, help="Put the prompt through the model's chat template.")
    token_logprobs: bool = option(False, help="Also give each token's log-probability.")
    normalize: Normalize | None = option(None, help="Rank by log-probability per token or char.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")
    top_k: int | None = option(None, minimum=1, help="Score only the K best candidates, exactly.")
    gold_column: str | None = option(None, help="The right candidate, by index or text.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.top_k and self.normalize:
            raise UsageError(
                "--top-k cannot be used with --normalize: a normalised score can rise as tokens "
                "are added, so no candidate could be ruled out early"
            )
        self.required_columns()  # parses the template

    @cached_property
    def _template(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    def required_columns(self) -> list[tuple[str, ...]]:
        names = list(self._template.columns) if self._template else [self.prompt_column]
        if self.candidates is None:
            names.append(self.candidates_column)
        if self.gold_column:
            names.append(self.gold_column)
        return [(name,) for name in names]

    def result_fields(self) -> list[pa.Field]:
        scores = pa.list_(score_type(tokens=self.token_logprobs))
        return [pa.field("scores", scores), pa.field("best", pa.int32())]

    def identity(self) -> dict[str, Any]:
        settings = super().identity()
        del settings["gold_column"]  # it changes only the summary
        return settings

    def check(self, model: Model) -> None:
        super().check(model)
        if not model.tokenizer.hf.chat_template and self.chat:
            raise UsageError(f"--chat needs a chat template, and {model.options.model} has none")

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[ScoreRequest | RowError]:
        tokenizer, affixed = model.tokenizer, lru_cache(64)(self._all_affixed)

        def checked(row: Row) -> TextRow | EncodedRow:
            prompt, candidates = self._cells(row)
            if prompt is None:
                raise RowError("null prompt")
            prompt, candidates = _as_python(prompt), _as_list(candidates)
            if self.chat:
                prompt = tokenizer.chat_prompt(prompt)
            if isinstance(prompt, str):
                return TextRow(prompt, affixed(_as_texts(candidates)))
            return rule.join_ids(tokenizer, *self._token_ids(prompt, candidates))

        def request(row: EncodedRow) -> ScoreRequest:
            row = rule.fit_model(tokenizer, row, model.limits, cut=self.truncate is not None)
            return ScoreRequest(row, self.token_logprobs, self.top_k, self.normalize)

        return each(request, rule.encode_rows(tokenizer, each(checked, rows)))

    def run(self, model: Model, rows: Sequence[ScoreRequest]) -> pa.Table:
        return rank_requests(model, rows)

    def cost(self, rows: Sequence[ScoreRequest]) -> int:
        return joint_cost([request.row.fan for request in rows])

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
        if self.gold_column:
            best = self.column_prefix + "best"
            for row in read_rows(table, [self.gold_column, self.candidates_column, best]):
                candidates = _as_list(self._candidates_of(row))
                gold = self._gold_index(row[self.gold_column], candidates)
                if gold is None:
                    tally["no gold"] += 1
                else:
                    tally["right" if candidates[gold] == candidates[row[best]] else "wrong"] += 1
        return tally

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        lines = []
        if judged := totals["right"] + totals["wrong"]:
            accuracy = totals["right"] / judged
            error = math.sqrt(accuracy * (1 - accuracy) / max(judged - 1, 1))
            counts = f"{totals['right']:,} of {judged:,}"
            lines.append(("Accuracy", f"{accuracy:.1%} ± {error:.1%} ({counts})"))
        if unusable := totals["no gold"]:
            why = f"{self.gold_column!r} is neither a candidate nor an index"
            lines.append(("Not judged", f"{unusable:,} where {why}"))
        return lines

    def _cells(self, row: Row) -> tuple[Any, Any]:
        prompt = self._template.render(row) if self._template else row[self.prompt_column]
        return prompt, self._candidates_of(row)

    def _candidates_of(self, row: Row) -> Any:
        if self.candidates is not None:
            return self.candidates
        cell = row[self.candidates_column]
        if isinstance(cell, str):
            return parse_list(cell) if cell.strip() else None
        return cell

    def _all_affixed(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        if not (self.candidate_prefix or self.candidate_suffix):
            return texts
        return tuple(f"{self.candidate_prefix}{text}{self.candidate_suffix}" for text in texts)

    def _token_ids(self, prompt: Any, candidates: list[Any]) -> tuple[Tokens, list[Tokens]]:
        ids = _as_ids(
            prompt, "bad prompt: expected text or token ids (messages need the chat option)"
        )
        if self.candidate_prefix or self.candidate_suffix or self.normalize == "char":
            raise RowError("bad candidates: token ids have no characters to count or add text to")
        complaint = "bad candidates: after a prompt of token ids, each must be token ids too"
        return ids, [_as_ids(_as_python(candidate), complaint) for candidate in candidates]

    def _gold_index(self, gold: object, candidates: list[Any]) -> int | None:
        if not isinstance(gold, str):
            is_number = isinstance(gold, int | float) and not isinstance(gold, bool)
            return int(gold) if is_number and gold in range(len(candidates)) else None  # type: ignore[call-overload]
        texts = tuple(map(str, candidates))
        if gold in texts:
            return texts.index(gold)
        if gold in (affixed := self._all_affixed(texts)):
            return affixed.index(gold)
        digits = gold.strip().removesuffix(".0")
        if digits.isdecimal() and len(digits) < 10 and int(digits) < len(texts):
            return int(digits)
        stripped = [text.strip() for text in texts]
        return stripped.index(gold.strip()) if gold.strip() in stripped else None


def _as_python(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _as_list(candidates: Any) -> list[Any]:
    candidates = _as_python(candidates)
    if candidates is not None and not isinstance(candidates, list | tuple):
        raise RowError(f"bad candidates: expected a list, not {type(candidates).__name__}")
    if not candidates:
        raise RowError("no candidates")
    return list(candidates)


def _is_integer(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def _as_texts(candidates: list[Any]) -> tuple[str, ...]:
    if set(map(type, candidates)) != {str}:
        for index, candidate in enumerate(candidates):
            if not (isinstance(candidate, str) or _is_integer(candidate)):
                kind = "null" if candidate is None else f"a {type(candidate).__name__}"
                raise RowError(f"bad candidates: candidate {index} is {kind}, not text")
        return tuple(map(str, candidates))
    return tuple(candidates)


def _as_ids(value: Any, complaint: str) -> Tokens:
    if not isinstance(value, list | tuple):
        raise RowError(complaint)
    if set(map(type, value)) != {int} and not all(map(_is_integer, value)):
        raise RowError(complaint)
    if value and not 0 <= min(value) <= max(value) < 2**31:
        raise RowError(f"unknown token: ids run from {min(value)} to {max(value)}")
    return np.array(value, np.int32)
