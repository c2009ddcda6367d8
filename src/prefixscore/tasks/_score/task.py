"""The score task: how likely is each candidate after the prompt?"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import tee
from typing import Any, Literal, Self

import pyarrow as pa

from prefixscore._engine.trie.fans import joint_cost
from prefixscore._errors import RowError, UsageError, each
from prefixscore._images.files import ImageFile
from prefixscore._labels.asking.baseline import BLANK, KINDS
from prefixscore._labels.asking.examples import Example
from prefixscore._labels.asking.orders import Asked, Posed, encode_posed
from prefixscore._labels.asking.task import AskingTask
from prefixscore._labels.counts import PICKED, bare, count_label
from prefixscore._labels.gold import readings
from prefixscore._labels.gold_task import WITH_GOLD, tally_readings
from prefixscore._labels.metrics import judge_pick
from prefixscore._labels.summary import pick_lines, pick_metrics
from prefixscore._model import Model
from prefixscore._options import flag, option
from prefixscore._table.cells import as_list, as_python, is_absent
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.image_task import Marked, lone_row_images
from prefixscore._table.rows import list_in, read_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Result, Row
from prefixscore._text.chat import Chat
from prefixscore._text.template import Template
from prefixscore.tasks._score.contexts import ContextWording, check_contexts, rank_contexts
from prefixscore.tasks._score.posing import Wording, affixed
from prefixscore.tasks._score.ranking import Normalize, ScoreRequest, rank_requests, score_type

_OF_ONE_ORDER = "top_k", "token_logprobs", "top_logprobs"


@dataclass(frozen=True, kw_only=True)
class ScoreTask(AskingTask[ScoreRequest]):
    """Adds `scores`, `best` and `best_candidate` to rows of a prompt and its candidates."""

    name = "score"

    prompt_column: str = option("prompt", help="The column that holds the prompt.")
    candidates_column: str = option("candidates", help="The column that holds the candidates.")
    template: str | None = option(None, help=r"Build the prompt from columns: 'Q: {text}\nA:'.")
    candidate: list[str] | None = option(
        None, help="One candidate, as fixed text or from columns: ' {sol1}'. Repeatable."
    )
    context: list[str] | None = option(
        None, help="One of several prompts that compete for the one --candidate. Repeatable."
    )
    blank_column: str | None = option(
        None, help="A text with a _ in it, whose sides --context can use as {before} and {after}."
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
        None,
        help="What to subtract for ranking: blank (the template with N/A in each field), sample "
        "(each label's mean over some rows), none, or a second template.",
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
        check_contexts(self)
        if self.gold_labels:
            self._check_labels(self.gold_labels)
        if not self.chat and (flags := self._chat_flags("end_turn")):
            raise UsageError(f"{flags[0]} needs --chat")
        self.required_columns()  # parses the templates
        self._check_asking()

    def _check_labels(self, labels: Sequence[str]) -> None:
        if not self.gold_column:
            raise UsageError("--gold-labels needs --gold-column")
        if (fixed := self.context or self.candidate or self.candidates) and len(fixed) != len(
            labels
        ):
            raise UsageError(
                f"--gold-labels has {len(labels)} values, but there are {len(fixed)} candidates"
            )

    def _check_asking(self) -> None:
        wording, templates = self._wording, self._candidate_templates
        if self.letters and self.template is not None and not wording.lists_options:
            raise UsageError("--letters needs {options} in the template, where the options go")
        if self.letters and self.normalize:
            raise UsageError("--normalize has no meaning with --letters, which scores a letter")
        if self.rotations and (names := [name for name in _OF_ONE_ORDER if getattr(self, name)]):
            raise UsageError(f"{flag(names[0])} cannot be used with --rotations, which gives means")
        if self.baseline == BLANK and not (wording.prompt_columns or self.image_column):
            raise UsageError("--baseline blank needs a template with a column in it")
        if self.baseline == BLANK and self.letters and self.template is None:
            raise UsageError("--baseline blank with --letters needs a template")
        if self.letters and templates:  # how many there are does not depend on the row
            self._check_letters(self.candidate or ())
        is_fixed = (templates and not any(t.columns for t in templates)) or self.candidates
        self._check_fixed(
            [list(map(str, self.candidate or self.candidates or ()))] if is_fixed else None
        )

    @property
    def _wording(self) -> Wording:
        if self.context:
            return ContextWording.of(self)
        return Wording(**{own.name: getattr(self, own.name) for own in fields(Wording)})

    @cached_property
    def _contexts(self) -> ContextWording:
        return ContextWording.of(self)

    @cached_property
    def _candidate_templates(self) -> list[Template]:
        texts = None if self.context else self.candidate
        return [Template(text, may_be_fixed=True) for text in texts or ()]

    def required_columns(self) -> list[tuple[str, ...]]:
        wording = self._wording
        names = [*wording.prompt_columns, *self._group_columns(), *self._image_columns]
        names += [name for template in self._candidate_templates for name in template.columns]
        names += wording.baseline_columns
        if self.candidates is None and not self.candidate:
            names.append(self.candidates_column)
        if self.gold_column:
            names.append(self.gold_column)
        return [(name,) for name in dict.fromkeys(names)]

    def optional_columns(self) -> list[str]:
        return [*super().optional_columns(), *[TOOLS] * self.chat]

    def prompt_columns(self) -> list[str]:
        first = [*[TOOLS] * self.chat, *self._group_columns(), *self._image_columns]
        return [*first, *self._wording.prompt_columns]

    def message_columns(self) -> list[str]:
        reads_prompts = self.template is None and not self.context
        return [self.prompt_column] if self.chat and reads_prompts else []

    def for_columns(self, names: Collection[str]) -> Self:
        is_taken = self._names_best and self.column_prefix + "best_candidate" in names
        fitted = super().for_columns(names)
        return replace(fitted, _names_best=False) if is_taken else fitted

    def result_fields(self) -> list[pa.Field]:
        top, baseline = bool(self.top_logprobs), self.has_baseline
        scores = pa.list_(score_type(tokens=self.token_logprobs or top, top=top, baseline=baseline))
        named = [pa.field("best_candidate", pa.string())] * self._names_best
        best = [pa.field("best", pa.int32()), *named]
        return [pa.field("scores", scores), *best, *self._consistency_fields()]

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
        wording, chat, top = self._wording, self._chat(model), self.top_logprobs or 0
        if top > (vocabulary := model.limits.vocabulary or top):
            raise UsageError(f"--top-logprobs is {top}, but the model has {vocabulary} tokens")

        def chat_about(files: list[ImageFile]) -> Chat:
            return self._chat_about(model, files) if files else chat

        def posed(row: Row) -> Posed:
            draw = self._draw_for(row, "")
            candidates, marked = (
                self._candidates_of(row),
                self.marked(row) if self.chat else Marked(row),
            )
            found = wording.posed(marked, candidates, draw, chat_about, model.tokenizer)
            return replace(found, means=self._means[0]) if self._means else found

        def request(asked: Asked, cells: Row) -> ScoreRequest:
            labels = self._candidates_of(cells) if asked.row.texts else ()
            tokens, rotates = self.token_logprobs or bool(top), bool(self.rotations)
            return ScoreRequest(asked, tokens, self.top_k, self.normalize, top, labels, rotates)

        rows, again = tee(rows)
        return each(request, encode_posed(model, each(posed, rows), cut=bool(self.truncate)), again)

    def run(
        self, model: Model, rows: Sequence[ScoreRequest]
    ) -> pa.Table | Iterator[Result | RowError]:
        return rank_contexts(model, rows) if self.context else rank_requests(model, rows)

    def cost(self, rows: Sequence[ScoreRequest]) -> int:
        return joint_cost([order.fan for request in rows for order in request.question.orders])

    def tally(self, table: pa.Table) -> Counter[str]:
        tally = self._consistency_tally(table)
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
        return pick_metrics(self.verdict(totals).sums) | self._consistency_metrics(totals)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return pick_lines(self, totals) + self._consistency_lines(totals)

    def _gold_readings(self, row: Row, candidates: list[Any]) -> dict[str, list[int]]:
        gold = row.get(self.gold_column or "")
        found = readings(gold, candidates, self.gold_labels)
        if "text" not in found and (self.candidate_prefix + self.candidate_suffix).strip():
            texts = affixed(
                tuple(map(str, candidates)), self.candidate_prefix, self.candidate_suffix
            )
            found = readings(gold, texts) | found
        return found

    def _candidates_of(self, row: Row) -> list[Any]:
        """A blank option is empty text."""
        if self.context:
            return self._contexts.contexts(row)
        if self.candidate:
            return [_option(template, row) for template in self._candidate_templates]
        if self.candidates is not None:
            return _with_blanks(as_list(self.candidates, "candidates"))
        return _with_blanks(list_in(row[self.candidates_column], "candidates"))

    def _golds(self, row: Row) -> Iterator[tuple[str, dict[str, list[int]]]]:
        if not self.gold_column:
            raise UsageError("--examples needs --gold-column, which names each one's answer")
        yield "", self._gold_readings(row, self._candidates_of(row))

    def examples_in(self, row: Row) -> Iterator[tuple[str, Example]]:
        if not is_absent(gold := row.get(self.gold_column or "")):
            rights, candidates = self.right_candidates(row)
            if not rights:
                raise RowError(f"bad gold: {gold!r:.60} names none of its candidates")
            yield "", self._wording.solved(self.marked(row), candidates, rights[0])


def lone_row_options(
    baseline: str | None, examples: Any, candidates: Any, images: Any
) -> dict[str, Any]:
    """For a call with one row. Its baseline is plain text, which the row holds under that name."""
    options = {"baseline": baseline if baseline in (None, *KINDS) else "{baseline}"}
    if examples is None:
        return options | lone_row_images(images, None)
    if not isinstance(examples, list | tuple) or not all(isinstance(e, Mapping) for e in examples):
        raise UsageError("examples takes a list of objects, each with a prompt and its gold")
    rows = [{"candidates": candidates, "baseline": baseline, **example} for example in examples]
    gold = {"gold_column": "gold", "gold_format": "text"}
    return options | gold | {"examples": rows} | lone_row_images(images, rows)


def _option(template: Template, row: Row) -> str:
    is_blank = template.columns and all(is_absent(row.get(name)) for name in template.columns)
    return "" if is_blank else template.render(row)


def _with_blanks(candidates: Sequence[Any]) -> list[Any]:
    if set(map(type, candidates)) == {str}:
        return list(candidates)
    return [own if isinstance(own, str) or not is_absent(own) else "" for own in candidates]
