"""The score task: how likely is each candidate after the prompt?"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import tee
from typing import Any, Literal, Self

import pyarrow as pa

from prefixscore._engine.trie.fans import joint_cost
from prefixscore._engine.trie.ragged import Tokens
from prefixscore._errors import RowError, UsageError, each, or_raise
from prefixscore._labels.counts import PICKED, bare, count_label
from prefixscore._labels.gold import readings
from prefixscore._labels.gold_task import WITH_GOLD, GoldTask, tally_readings
from prefixscore._labels.metrics import judge_pick
from prefixscore._labels.summary import pick_lines, pick_metrics
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_list, as_python, is_absent
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.rows import list_in, read_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Row
from prefixscore._text import rule
from prefixscore._text.rule import EncodedRow, TextRow
from prefixscore._text.template import Template
from prefixscore.tasks._score.ranking import Normalize, ScoreRequest, rank_requests, score_type


@dataclass(frozen=True, kw_only=True)
class ScoreTask(GoldTask[ScoreRequest]):
    """Adds `scores`, `best` and `best_candidate` to rows of a prompt and its candidates."""

    name = "score"

    prompt_column: str = option("prompt", help="The column that holds the prompt.")
    candidates_column: str = option("candidates", help="The column that holds the candidates.")
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    candidate: list[str] | None = option(
        None, help="One candidate, as fixed text or from columns: ' {sol1}'. Repeatable."
    )
    candidates: Sequence[str] | None = field(default=None)
    """The same candidates for every row, in place of a column."""
    candidate_prefix: str = option("", help="Text before each candidate, such as a space.")
    candidate_suffix: str = option("", help="Text after each candidate, such as an end token.")
    chat: bool = option(False, help="Score each candidate as the assistant's reply to the prompt.")
    end_turn: bool = option(False, help="End each candidate as the chat template ends a reply.")
    token_logprobs: bool = option(False, help="Also give each token's log-probability.")
    top_logprobs: int | None = option(
        None, minimum=0, help="Also give the model's N likeliest tokens at each scored token."
    )
    baseline: str | None = option(
        None, help="A second template. Each candidate's total after it is subtracted for ranking."
    )
    normalize: Normalize | None = option(None, help="Rank by log-probability per token or char.")
    truncate: Literal["left"] | None = option(None, help="Cut a prompt that is too long.")
    top_k: int | None = option(None, minimum=1, help="Score only the K best candidates, exactly.")
    _names_best: bool = field(default=True, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.candidate, str):
            raise UsageError("candidate takes a list, with one text for each candidate")
        object.__setattr__(self, "candidates", as_python(self.candidates))
        if self.top_k and self.normalize:
            raise UsageError(
                "--top-k cannot be used with --normalize: a normalised score can rise as tokens "
                "are added, so no candidate could be ruled out early"
            )
        if self.candidate and self.candidates is not None:
            raise UsageError("give either --candidate or --candidates-file, not both")
        if self.gold_labels:
            self._check_labels(self.gold_labels)
        if not self.chat and (flags := self._chat_flags("end_turn")):
            raise UsageError(f"{flags[0]} needs --chat")
        self.required_columns()  # parses the templates

    def _check_labels(self, labels: Sequence[str]) -> None:
        if not self.gold_column:
            raise UsageError("--gold-labels needs --gold-column")
        if (fixed := self.candidate or self.candidates) and len(fixed) != len(labels):
            raise UsageError(
                f"--gold-labels has {len(labels)} values, but there are {len(fixed)} candidates"
            )

    @cached_property
    def _template(self) -> Template | None:
        return None if self.template is None else Template(self.template)

    @cached_property
    def _baseline(self) -> Template | None:
        return None if self.baseline is None else Template(self.baseline, may_be_fixed=True)

    @cached_property
    def _candidate_templates(self) -> list[Template]:
        return [Template(text, may_be_fixed=True) for text in self.candidate or ()]

    def required_columns(self) -> list[tuple[str, ...]]:
        names = list(self._template.columns) if self._template else [self.prompt_column]
        names += [name for template in self._candidate_templates for name in template.columns]
        names += self._baseline.columns if self._baseline else []
        if self.candidates is None and not self.candidate:
            names.append(self.candidates_column)
        if self.gold_column:
            names.append(self.gold_column)
        return [(name,) for name in dict.fromkeys(names)]

    def optional_columns(self) -> list[str]:
        return [TOOLS] if self.chat else []

    def prompt_columns(self) -> list[str]:
        own = self._template.columns if self._template else [self.prompt_column]
        return [*self.optional_columns(), *own]

    def for_columns(self, names: Collection[str]) -> Self:
        is_taken = self._names_best and self.column_prefix + "best_candidate" in names
        return replace(self, _names_best=False) if is_taken else self

    def result_fields(self) -> list[pa.Field]:
        top, baseline = bool(self.top_logprobs), self.baseline is not None
        scores = pa.list_(score_type(tokens=self.token_logprobs or top, top=top, baseline=baseline))
        named = [pa.field("best_candidate", pa.string())] * self._names_best
        return [pa.field("scores", scores), pa.field("best", pa.int32()), *named]

    def check(self, model: Model) -> None:
        super().check(model)
        _ = model.tokenizer
        if self.template is not None and self.prompt_column != ScoreTask.prompt_column:
            raise UsageError("give either --template or --prompt-column, not both")
        is_given = self.candidate or self.candidates is not None
        if is_given and self.candidates_column != ScoreTask.candidates_column:
            raise UsageError("give either --candidates-column or the candidates, not both")
        if self.chat:
            self._check_template(model)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[ScoreRequest | RowError]:
        tokenizer, chat, affixed = model.tokenizer, self._chat(model), lru_cache(64)(self._affixed)

        top = self.top_logprobs or 0
        if top > (vocabulary := model.limits.vocabulary or top):
            raise UsageError(f"--top-logprobs is {top}, but the model has {vocabulary} tokens")

        def checked(template: Template | None, row: Row) -> TextRow | EncodedRow:
            prompt = template.render(row) if template else row[self.prompt_column]
            if prompt is None:
                raise RowError("null prompt")
            prompt, candidates = as_python(prompt), self._candidates_of(row)
            if self.chat:
                slot = chat.slot(prompt, row.get(TOOLS))
                if self.end_turn and not slot.end:
                    raise RowError("no end of turn: the chat template writes nothing after a reply")
                endings = affixed(_as_texts(candidates), slot.end if self.end_turn else "")
                return TextRow(slot.prompt, endings, slot.warnings)
            if isinstance(prompt, str):
                return TextRow(prompt, affixed(_as_texts(candidates)))
            return rule.join_ids(tokenizer, *self._token_ids(prompt, candidates))

        def encoded(template: Template | None, rows: Iterable[Row]) -> Iterator[Any]:
            texts = each(partial(checked, template), rows)
            return rule.encode_for_model(tokenizer, texts, model.limits, cut=bool(self.truncate))

        def request(cells: Row, *outcomes: EncodedRow | RowError) -> ScoreRequest:
            row, baseline = or_raise(outcomes[0]), or_raise(outcomes[1]) if outcomes[1:] else None
            if baseline and ((baseline.starts < 0) != (row.starts < 0)).any():
                raise RowError("bad baseline: a candidate has tokens after only one of the prompts")
            labels = self._candidates_of(cells) if row.texts else ()
            tokens, other = self.token_logprobs or bool(top), baseline.fan if baseline else None
            return ScoreRequest(row, tokens, self.top_k, self.normalize, top, other, labels)

        rows, *copies = tee(rows, 3 if self._baseline else 2)
        streams = map(encoded, (self._template, self._baseline), copies)
        return each(request, rows, *streams)

    def run(self, model: Model, rows: Sequence[ScoreRequest]) -> pa.Table:
        return rank_requests(model, rows)

    def cost(self, rows: Sequence[ScoreRequest]) -> int:
        return joint_cost([request.row.fan for request in rows])

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
        best = self.column_prefix + "best"
        for row in read_rows(table, [*input_columns(self), best]):
            labels = bare(candidates := self._candidates_of(row))
            tally.update(count_label(PICKED, "", labels, row[best]))
            if self.gold_column:
                found = self._gold_readings(row, candidates)
                tally.update(tally_readings("", found, partial(judge_pick, labels, row[best])))
                tally[WITH_GOLD] += 1
        return tally

    def right_candidates(self, row: Row) -> tuple[list[int], list[Any]]:
        """The indexes of a row's right candidates, if it is judged, and all its candidates."""
        candidates = self._candidates_of(row)
        return self._settled_reading("", self._gold_readings(row, candidates)) or [], candidates

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return pick_metrics(self.verdict(totals).sums)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return pick_lines(self, totals)

    def _gold_readings(self, row: Row, candidates: list[Any]) -> dict[str, list[int]]:
        gold = row.get(self.gold_column or "")
        found = readings(gold, candidates, self.gold_labels)
        if "text" not in found and (self.candidate_prefix + self.candidate_suffix).strip():
            found = readings(gold, self._affixed(tuple(map(str, candidates)))) | found
        return found

    def _candidates_of(self, row: Row) -> list[Any]:
        """A blank option is empty text."""
        if self.candidate:
            return [_option(template, row) for template in self._candidate_templates]
        if self.candidates is not None:
            return _with_blanks(as_list(self.candidates, "candidates"))
        return _with_blanks(list_in(row[self.candidates_column], "candidates"))

    def _affixed(self, texts: tuple[str, ...], end: str = "") -> tuple[str, ...]:
        before, after = self.candidate_prefix, self.candidate_suffix + end
        return tuple(text and before + text + after for text in texts) if before or after else texts

    def _token_ids(self, prompt: Any, candidates: list[Any]) -> tuple[Tokens, list[Tokens]]:
        ids = rule.token_ids(
            prompt, "bad prompt: expected text or token ids (messages need the chat option)"
        )
        if self.candidate_prefix or self.candidate_suffix or self.normalize == "char":
            raise RowError("bad candidates: token ids have no characters to count or add text to")
        complaint = "bad candidates: after a prompt of token ids, each must be token ids too"
        listed: Iterable[Any] = ([] if own == "" else own for own in map(as_python, candidates))
        return ids, [rule.token_ids(own, complaint) for own in listed]


def _option(template: Template, row: Row) -> str:
    is_blank = template.columns and all(is_absent(row.get(name)) for name in template.columns)
    return "" if is_blank else template.render(row)


def _with_blanks(candidates: Sequence[Any]) -> list[Any]:
    if set(map(type, candidates)) == {str}:
        return list(candidates)
    return [own if isinstance(own, str) or not is_absent(own) else "" for own in candidates]


def _as_texts(candidates: list[Any]) -> tuple[str, ...]:
    if set(map(type, candidates)) != {str}:
        for index, candidate in enumerate(candidates):
            if not (isinstance(candidate, str) or rule.is_integer(candidate)):
                kind = type(candidate).__name__
                raise RowError(f"bad candidates: candidate {index} is a {kind}, not text")
        return tuple(map(str, candidates))
    return tuple(candidates)
