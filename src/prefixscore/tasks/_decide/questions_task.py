"""What `decide` and `fit` share: where a row's state, questions and gold are."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from prefixscore._errors import RowError, UsageError
from prefixscore._labels.gold_task import GoldTask
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_python, is_absent
from prefixscore._table.chat_task import TOOLS
from prefixscore._table.task import Prepared, Row
from prefixscore._text.nested import parse_nested
from prefixscore.tasks._decide.questions import (
    Question,
    State,
    lone_question,
    parse_questions,
    parse_state,
)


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
            [one] = parse_questions([lone])
            # Its keys only repeat the labels, so they do not settle a tie between gold formats.
            return [one if self.candidates is None else replace(one, has_own_keys=False)]
        return None if self.questions is None else parse_questions(self.questions)

    def for_any_questions(self) -> Self:
        """This task for rows that bring their own questions."""
        return replace(self, questions=None, question=None, candidates=None, multi_label=False)

    def required_columns(self) -> list[tuple[str, ...]]:
        asked = None if self._fixed_questions else self.questions_column
        state = self.image_column or [self.state_column]
        if self.state_column != QuestionsTask.state_column:
            state = list(dict.fromkeys([*state, self.state_column]))
        return [(name,) for name in (*state, asked, self.gold_column) if name]

    def optional_columns(self) -> list[str]:
        return [*super().optional_columns(), self.state_column, TOOLS]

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

    def state_of(self, row: Row) -> State:
        if not self.image_column:
            return State(parse_state(row[self.state_column]))
        _, marks, files = self.marked(row)
        given = row.get(self.state_column)
        text = "" if files and is_absent(given) else parse_state(given)
        # A route may have put an image's mark at its own place, in the state or in a question.
        placed = "".join([text, *(question.text for question in self._questions_of(row))])
        return State("".join(mark for mark in marks if mark not in placed) + text, files)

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

    def unlabelled_questions(self, row: Row) -> list[Question]:
        return [replace(question, gold=None) for question in self._questions_of(row)]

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
