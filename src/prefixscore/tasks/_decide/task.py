"""The decide task: typed questions about a state, answered with distributions."""

import json
import os
import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Literal, Self

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._images.files import ImageFile
from prefixscore._labels.asking.baseline import SAMPLE
from prefixscore._labels.asking.examples import Example
from prefixscore._labels.asking.orders import CONSISTENCY, Asked, Posed
from prefixscore._labels.asking.task import AskingTask
from prefixscore._labels.counts import PICKED, count_label
from prefixscore._labels.gold_task import WITH_GOLD, tally_readings
from prefixscore._labels.summary import question_lines, question_metrics
from prefixscore._model import Model
from prefixscore._options import flag, option
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.image_task import lone_row_images
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Result, Row
from prefixscore.tasks._decide.answers import (
    DecideRequest,
    decide_requests,
    load_weights,
    prepared_for,
)
from prefixscore.tasks._decide.head_files import HeadFiles, built_in_head, read_head_folder
from prefixscore.tasks._decide.judging import judge_answer, read_answer
from prefixscore.tasks._decide.prompts import zero_shot_prompts
from prefixscore.tasks._decide.questions import (
    MULTI,
    Answer,
    Question,
    State,
    parse_questions,
)
from prefixscore.tasks._decide.questions_task import QuestionsTask
from prefixscore.tasks._decide.scope import example_question
from prefixscore.tasks._decide.zero_shot import Wording, offers_of

_ANSWER = {
    "id": pa.string(),
    "type": pa.string(),
    "distribution": pa.list_(pa.struct({"key": pa.string(), "probability": pa.float64()})),
    "value": pa.string(),
    "values": pa.list_(pa.string()),
    "probability": pa.float64(),
    "description": pa.string(),
    "top_probability": pa.float64(),
    "margin": pa.float64(),
    "score": pa.float64(),
    "level": pa.int32(),
    "legend": pa.list_(pa.string()),
    CONSISTENCY: pa.float64(),
}

_OF_IMAGES = "image_root", "max_images", "max_megapixels"


@dataclass(frozen=True, kw_only=True)
class DecideTask(QuestionsTask[DecideRequest], AskingTask[DecideRequest]):
    """Adds `answers` to rows of a state and its questions."""

    name = "decide"

    head: str | None = option(None, help="A folder that `prefixscore fit` wrote for this model.")
    template: str | None = option(
        None, help="A zero-shot prompt of your own, with {state}, {question} and {options}."
    )
    baseline: Literal["blank", "sample", "none"] | None = option(
        None,
        help="What zero-shot answers subtract: their scores with N/A as the state (blank, the "
        "default), each label's mean over some rows (sample), or nothing.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head is not None:  # a worker has another working directory
            object.__setattr__(self, "head", os.path.abspath(os.path.expanduser(self.head)))
        self._wording.check()
        parts = [part for one in self._fixed_questions or () for part in one.parts()]
        self._check_fixed([part.replies for part in parts] or None)

    def for_any_questions(self) -> Self:
        """A sample baseline is that of its own questions' labels, so others get the usual one."""
        usual = replace(self, baseline=None, _means=()) if self.baseline == SAMPLE else self
        return QuestionsTask.for_any_questions(usual)

    def for_one_call(self, questions: Any, images: Any = None, **options: Any) -> Self:
        """With other options. Any examples among them are rows of these questions."""
        if options.get("letters") is False:
            options = {"rotations": None} | options
        if options.get("examples") is not None:
            parse_questions(questions)  # so that a bad one is the row's error
            options = {"gold_column": "gold", "questions": questions, "_draws": None} | options
        elif self._draws and options.keys() - {"baseline", "rotations", *_OF_IMAGES}:
            raise UsageError("these options would change the examples; give those again with them")
        pictured = lone_row_images(images, options.get("examples"))
        options |= pictured if pictured["image_column"] or self.image_column else {}
        return replace(self, **options) if options else self

    def zero_shot_flags(self) -> list[str]:
        """Those that are set, of the flags that a head does not read."""
        names = "list_options", "template", "letters", "examples"
        flags = [flag(name) for name in names if getattr(self, name)]
        return self._chat_flags() + flags + ["--baseline"] * self.has_baseline

    @cached_property
    def _fitted_head(self) -> HeadFiles | None:
        return read_head_folder(self.head) if self.head else None

    def _head_for(self, model: Model) -> HeadFiles | None:
        return self._fitted_head or built_in_head(model)

    def known_questions(self) -> list[dict[str, Any]] | None:
        """Questions that its fitted head knows, or None if it answers any."""
        scope = self._fitted_head.scope if self._fitted_head else None
        return [example_question(kind, known) for kind, known in scope.items()] if scope else None

    def result_fields(self) -> list[pa.Field]:
        return [pa.field("answers", pa.list_(pa.struct(_ANSWER))), *self._consistency_fields()]

    def required_columns(self) -> list[tuple[str, ...]]:
        return [*super().required_columns(), *((name,) for name in self._group_columns())]

    def prompt_columns(self) -> list[str]:
        return [*self._group_columns(), *self._image_columns, self.state_column]

    def identity(self) -> dict[str, Any]:
        digest = self._fitted_head.digest if self._fitted_head else None
        return super().identity() | {"head": digest}

    def check(self, model: Model) -> None:
        super().check(model)
        if self._fitted_head:
            self._fitted_head.check_fitted_on(model.checkpoint.identity)
            self._fitted_head.check_processor(model.options.processor_options)
        if self._head_for(model) and (flags := self.zero_shot_flags()):
            raise UsageError(f"{flags[0]} has no effect with a head, which has a prompt of its own")

    def load(self, model: Model) -> None:
        super().load(model)
        if head := self._head_for(model):
            load_weights(model, head)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[DecideRequest | RowError]:
        def request(row: Row) -> DecideRequest:
            state, questions = self.state_of(row), self._questions_of(row)
            if head := self._head_for(model):
                return prepared_for(model, head, state, questions)
            prompts = self._zero_shot(model, row, state, questions)
            if self._means:
                prompts = [
                    replace(p, means=own) for p, own in zip(prompts, self._means, strict=True)
                ]
            fans = [fan for prompt in prompts for fan in prompt.fans]
            return DecideRequest(questions, fans, None, prompts, bool(self.rotations))

        return each(request, rows)

    @cached_property
    def _wording(self) -> Wording:
        return Wording(**{own.name: getattr(self, own.name) for own in fields(Wording)})

    def _zero_shot(
        self, model: Model, row: Row, state: State, questions: list[Question]
    ) -> list[Asked]:
        """For each part of each question."""
        files = [*state.images, *self._example_images]
        chat, chats = self._chat_about(model, files), files or self._has_template(model)
        slot_after = partial(chat.slot, tools=row.get(TOOLS)) if chats else None
        own = {} if self.examples is None else offers_of(state.text, questions)

        def posed(whole: Question, part: Question) -> Posed:
            draw = self._draw_for(row, *_kinds_of(whole))
            return self._wording.posed(state.text, own, part, draw, slot_after)

        return zero_shot_prompts(model, state.text, questions, posed)

    @cached_property
    def _example_images(self) -> list[ImageFile]:
        drawn = (one for draw in (self._draws or {}).values() for one in draw.shown + draw.spare)
        return [file for example in drawn for file in example.images]

    def _golds(self, row: Row) -> Iterator[tuple[str, dict[str, list[float]]]]:
        for question in self.labelled_questions(row):
            if question.gold is not None:
                yield self.gold_group(question), question.gold_readings()

    def examples_in(self, row: Row) -> Iterator[tuple[str, Example]]:
        state, images = self.state_of(row)
        for question in (one for one in self.labelled_questions(row) if one.gold is not None):
            if (gold := self.gold_of(question)) is None:
                raise RowError(f"bad gold: {question.gold!r:.60} is not written as the others are")
            solved = [(question, gold.index(max(gold)))]
            if question.type == MULTI:  # one option that applies, and one that does not
                solved = list(zip(question.parts(), (int(not flag) for flag in gold), strict=True))
                random.Random(f"{self.seed} {state}").shuffle(solved)
                solved = list({right: (part, right) for part, right in solved}.values())
            kind = _kinds_of(question)[0 if self._fixed_questions else 1]
            for part, right in solved:
                yield (
                    kind,
                    replace(self._wording.solved(state, question, part, right), images=images),
                )

    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Iterator[Result | RowError]:
        return decide_requests(model, rows)

    def as_cells(self, result: Result) -> Result:
        return result | {"answers": list(map(_as_struct, result["answers"]))}

    def tally(self, table: pa.Table) -> Counter[str]:
        tally = self._consistency_tally(table)
        answers = self.column_prefix + "answers"
        for row in read_rows(table, [*input_columns(self), answers]):
            try:
                questions = self.labelled_questions(row)
            except RowError:
                tally[WITH_GOLD] += len(row[answers])
                continue
            for question, answer in zip(questions, row[answers], strict=True):
                predicted, picked = read_answer(question, answer)
                tally[WITH_GOLD] += question.gold is not None
                tally.update(count_label(PICKED, question.text, question.descriptions, picked))
                with suppress(RowError):
                    group, found = self.gold_group(question), question.gold_readings()
                    judge = partial(judge_answer, question, predicted, picked)
                    tally.update(tally_readings(group, found, judge))
        return tally

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return question_metrics(self.verdict(totals).sums) | self._consistency_metrics(totals)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return question_lines(self, totals) + self._consistency_lines(totals)


def _kinds_of(question: Question) -> tuple[str, str]:
    """A fixed question has examples of its own. The others share those of their type."""
    return f"question {question.id!r}, {question.text!r}", f"{question.type} questions"


def _as_struct(answer: Answer) -> dict[str, Any]:
    struct = answer | {"distribution": list(answer["distribution"].items())}
    if answer["type"] == "boolean":
        struct["value"] = json.dumps(answer["value"])
    return struct
