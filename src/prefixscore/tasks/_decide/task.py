"""The decide task: typed questions about a state, answered with distributions."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self

import pyarrow as pa

from prefixscore._errors import RowError, UsageError, each
from prefixscore._labels.counts import PICKED, count_label
from prefixscore._labels.gold_task import WITH_GOLD, GoldTask, tally_readings
from prefixscore._labels.summary import question_lines, question_metrics
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_python, is_absent
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Prepared, Result, Row
from prefixscore._text.chat import Slot
from prefixscore._text.nested import parse_nested
from prefixscore._text.rule import EncodedRow
from prefixscore.tasks._decide.answers import DecideRequest, decide_requests, loaded_head
from prefixscore.tasks._decide.head_files import HeadFiles, built_in_head, read_head_folder
from prefixscore.tasks._decide.judging import judge_answer, read_answer
from prefixscore.tasks._decide.prompts import head_fans, zero_shot_prompts
from prefixscore.tasks._decide.questions import (
    Answer,
    Question,
    lone_question,
    parse_questions,
    parse_state,
)
from prefixscore.tasks._decide.scope import check_scope, example_question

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
}


@dataclass(frozen=True, kw_only=True)
class QuestionsTask(GoldTask[Prepared]):
    """A task over rows of a state and its questions."""

    state_column: str = option("state", help="The column that holds the state.")
    questions_column: str = option("questions", help="The column that holds the questions.")
    questions: Sequence[Mapping[str, Any]] | None = field(default=None)
    """The same questions for every row, in place of a column."""
    question: str | None = option(
        None, help="One question for every row: a boolean, or a choice with --candidates-file."
    )
    candidates: Sequence[str] | None = field(default=None)
    """The options of `question`."""
    multi_label: bool = option(False, help="Ask about each candidate of --question by itself.")
    gold_column: str | None = option(
        None, help="The right answer to a row's one question, or a map of question id to answer."
    )
    list_options: bool = option(
        False, help="Show the options in the zero-shot prompt. It misleads very small models."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if isinstance(self.candidates, str):
            raise UsageError("candidates takes a list, with one text for each option")
        object.__setattr__(self, "candidates", as_python(self.candidates))
        if self.question is not None and self.questions is not None:
            raise UsageError("give either --question or --questions-file, not both")
        if self.candidates is not None and self.question is None:
            raise UsageError("--candidates-file needs --question")
        if self.multi_label and self.candidates is None:
            raise UsageError(
                "--multi-label needs --question and --candidates-file; in a list of questions, "
                "use the type multi"
            )
        try:
            fixed = self._fixed_questions
        except RowError as error:
            raise UsageError(str(error)) from None
        if self.gold_labels and fixed and not any(q.gold_labels for q in self._with_labels(fixed)):
            raise UsageError(
                f"--gold-labels has {len(self.gold_labels)} values, "
                "but no question has that many options or levels"
            )

    @cached_property
    def _fixed_questions(self) -> list[Question] | None:
        if self.question is not None:
            lone = lone_question(self.question, self.candidates, multi=self.multi_label)
            return parse_questions([lone])
        return None if self.questions is None else parse_questions(self.questions)

    def for_any_questions(self) -> Self:
        """This task for rows that bring their own questions."""
        return replace(self, questions=None, question=None, candidates=None, multi_label=False)

    def required_columns(self) -> list[tuple[str, ...]]:
        asked = None if self._fixed_questions else self.questions_column
        return [(name,) for name in (self.state_column, asked, self.gold_column) if name]

    def optional_columns(self) -> list[str]:
        return [TOOLS]

    def check(self, model: Model) -> None:
        checkpoint = model.checkpoint
        if not model.kind.agentjev_weights:
            super().check(model)
        elif checkpoint.adapter:
            raise UsageError(f"{checkpoint.name} is an AgentJev checkpoint, and takes no adapter")
        _ = checkpoint.config, checkpoint.tokenizer
        if self._fixed_questions and self.questions_column != QuestionsTask.questions_column:
            raise UsageError("give either --questions-column or the questions, not both")
        if flags := self._chat_flags():
            self._check_template(model, flags[0])

    def _zero_shot(
        self, model: Model, row: Row, state: str, questions: list[Question]
    ) -> list[EncodedRow]:
        chat = self._chat(model)

        def slot_after(message: str) -> Slot:
            return chat.slot([{"role": "user", "content": message}], row.get(TOOLS))

        chats = slot_after if self._has_template(model) else None
        return zero_shot_prompts(model, state, questions, chats, list_options=self.list_options)

    def _questions_of(self, row: Row) -> list[Question]:
        return self._fixed_questions or parse_questions(row[self.questions_column])

    def labelled_questions(self, row: Row) -> list[Question]:
        questions = self._with_labels(self._questions_of(row))
        if not self.gold_column:
            return questions
        if is_absent(gold := row[self.gold_column]):
            gold = {question.id: None for question in questions}
        if isinstance(gold, str) and gold.lstrip().startswith("{"):
            gold = parse_nested(gold, "bad gold")
        if isinstance(gold, dict):  # Python writes a key such as 0 without quotes
            gold = {str(key): value for key, value in gold.items()}
        if len(questions) == 1 and not (isinstance(gold, dict) and [*gold] == [questions[0].id]):
            gold = {questions[0].id: gold}
        if not isinstance(gold, dict):
            raise RowError(
                f"bad gold: {self.gold_column!r} must map each question's id to its gold"
            )
        return [replace(question, gold=gold.get(question.id)) for question in questions]

    def _with_labels(self, questions: list[Question]) -> list[Question]:
        """Labels are for the questions of as many candidates, and for a boolean only if alone."""
        labels = self.gold_labels or ()
        return [
            replace(question, gold_labels=labels)
            if len(question.keys) == len(labels)
            and (question.type != "boolean" or len(questions) == 1)
            else question
            for question in questions
        ]

    def gold_group(self, question: Question) -> str:
        """The questions of a group have their gold in one format."""
        if not self._fixed_questions:  # ids may be new in every row
            is_keyed = question.type != "boolean" and question.has_own_keys
            return f"{question.type} questions" + " with keys" * is_keyed
        return f"question {question.id!r}"

    def gold_of(self, question: Question) -> list[float] | None:
        """A labelled question's gold distribution, if it is judged. The task is settled."""
        with suppress(RowError):
            return self._settled_reading(self.gold_group(question), question.gold_readings())
        return None


@dataclass(frozen=True, kw_only=True)
class DecideTask(QuestionsTask[DecideRequest]):
    """Adds `answers` to rows of a state and its questions."""

    name = "decide"

    head: str | None = option(None, help="A folder that `prefixscore fit` wrote for this model.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.head is not None:  # a worker has another working directory
            object.__setattr__(self, "head", os.path.abspath(os.path.expanduser(self.head)))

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
        return [pa.field("answers", pa.list_(pa.struct(_ANSWER)))]

    def identity(self) -> dict[str, Any]:
        digest = self._fitted_head.digest if self._fitted_head else None
        return super().identity() | {"head": digest}

    def check(self, model: Model) -> None:
        super().check(model)
        if self._fitted_head:
            self._fitted_head.check_fitted_on(model.checkpoint.identity)
        listing = ["--list-options"] * self.list_options
        if self._head_for(model) and (flags := self._chat_flags() + listing):
            raise UsageError(f"{flags[0]} has no effect with a head, which has a prompt of its own")

    def load(self, model: Model) -> None:
        super().load(model)
        if head := self._head_for(model):
            loaded_head(model, head)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[DecideRequest | RowError]:
        def request(row: Row) -> DecideRequest:
            state, questions = parse_state(row[self.state_column]), self._questions_of(row)
            parts = [part for question in questions for part in question.parts()]
            if head := self._head_for(model):
                check_scope(head.scope, questions)
                return DecideRequest(questions, head_fans(model, state, parts), head)
            prompts = self._zero_shot(model, row, state, parts)
            return DecideRequest(questions, [prompt.fan for prompt in prompts], None, prompts)

        return each(request, rows)

    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Iterator[Result | RowError]:
        return decide_requests(model, rows)

    def as_cells(self, result: Result) -> Result:
        return result | {"answers": list(map(_as_struct, result["answers"]))}

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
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
        return question_metrics(self.verdict(totals).sums)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return question_lines(self, totals)


def _as_struct(answer: Answer) -> dict[str, Any]:
    struct = answer | {"distribution": list(answer["distribution"].items())}
    if answer["type"] == "boolean":
        struct["value"] = json.dumps(answer["value"])
    return struct
