"""The decide task: typed questions about a state, answered with distributions."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from prefixscore._engine.paths import joint_cost
from prefixscore._errors import RowError, UsageError, each
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.chat_task import TOOLS, ChatTask
from prefixscore._table.gold import (
    GOLD_FORMAT_HELP,
    GoldFormat,
    accuracy_metrics,
    accuracy_text,
    chosen_formats,
)
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore._table.task import Prepared, Result, Row
from prefixscore._text.chat import Slot
from prefixscore._text.rule import EncodedRow
from prefixscore.tasks._decide.agentjev import built_in_head, check_backbone, hidden_state_engine
from prefixscore.tasks._decide.answers import DecideRequest, decide_requests, loaded_head
from prefixscore.tasks._decide.head_files import HeadFiles, read_head_folder
from prefixscore.tasks._decide.prompts import head_fans, zero_shot_prompts
from prefixscore.tasks._decide.quality import Quality, judge
from prefixscore.tasks._decide.questions import (
    Answer,
    Question,
    parse_json,
    parse_questions,
    parse_state,
)

_ANSWER = {
    "id": pa.string(),
    "type": pa.string(),
    "distribution": pa.list_(pa.struct({"key": pa.string(), "probability": pa.float64()})),
    "value": pa.string(),
    "probability": pa.float64(),
    "description": pa.string(),
    "top_probability": pa.float64(),
    "margin": pa.float64(),
    "score": pa.float64(),
    "level": pa.int32(),
    "legend": pa.list_(pa.string()),
}


@dataclass(frozen=True, kw_only=True)
class QuestionsTask(ChatTask[Prepared]):
    """A task over rows of a state and its questions."""

    state_column: str = option("state", help="The column that holds the state.")
    questions_column: str = option("questions", help="The column that holds the questions.")
    questions: Sequence[Mapping[str, Any]] | None = field(default=None)
    """The same questions for every row, in place of a column."""
    gold_column: str | None = option(
        None, help="The right answer to a row's one question, or a map of question id to answer."
    )
    gold_format: GoldFormat = option("auto", help=f"For levels. {GOLD_FORMAT_HELP}")
    list_options: bool = option(
        False, help="Show the options in the zero-shot prompt. It misleads very small models."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            _ = self._fixed_questions
        except RowError as error:
            raise UsageError(str(error)) from None

    @cached_property
    def _fixed_questions(self) -> list[Question] | None:
        return None if self.questions is None else parse_questions(self.questions)

    def required_columns(self) -> list[tuple[str, ...]]:
        asked = self.questions_column if self.questions is None else None
        return [(name,) for name in (self.state_column, asked, self.gold_column) if name]

    def optional_columns(self) -> list[str]:
        return [TOOLS]

    def check(self, model: Model) -> None:
        check_backbone(model)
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
        questions = self._questions_of(row)
        if not self.gold_column:
            return questions
        gold = row[self.gold_column]
        if isinstance(gold, str) and gold.lstrip().startswith("{"):
            gold = parse_json(gold, "bad gold")
        if len(questions) == 1 and not (isinstance(gold, dict) and [*gold] == [questions[0].id]):
            gold = {questions[0].id: gold}
        if not isinstance(gold, dict):
            raise RowError(
                f"bad gold: {self.gold_column!r} must map each question's id to its gold"
            )
        return [replace(question, gold=gold.get(question.id)) for question in questions]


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

    def result_fields(self) -> list[pa.Field]:
        return [pa.field("answers", pa.list_(pa.struct(_ANSWER)))]

    def identity(self) -> dict[str, Any]:
        settings = super().identity()
        del settings["gold_column"], settings["gold_format"]  # they change only the summary
        return settings | {"head": self._fitted_head.digest if self._fitted_head else None}

    def check(self, model: Model) -> None:
        super().check(model)
        if self._fitted_head:
            self._fitted_head.check_fitted_on(model.identity())
        if self._head_for(model) and (flags := self._chat_flags()):
            raise UsageError(f"{flags[0]} has no effect with a head, which uses no chat template")

    def load(self, model: Model) -> None:
        hidden_state_engine(model)
        if head := self._head_for(model):
            loaded_head(model, head)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[DecideRequest | RowError]:
        def request(row: Row) -> DecideRequest:
            state, questions = parse_state(row[self.state_column]), self._questions_of(row)
            if head := self._head_for(model):
                return DecideRequest(questions, head_fans(model, state, questions), head)
            prompts = self._zero_shot(model, row, state, questions)
            return DecideRequest(questions, [prompt.fan for prompt in prompts], None, prompts)

        return each(request, rows)

    def run(self, model: Model, rows: Sequence[DecideRequest]) -> Iterator[Result | RowError]:
        return each(
            lambda made: {
                "answers": list(map(_as_struct, made.answers)),
                "warnings": made.warnings,
            },
            decide_requests(model, rows),
        )

    def cost(self, rows: Sequence[DecideRequest]) -> int:
        return joint_cost([fan for row in rows for fan in row.fans])

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
        answers = self.column_prefix + "answers"
        for row in read_rows(table, [*input_columns(self), answers]):
            try:
                questions = self.labelled_questions(row)
            except RowError:
                tally["with gold"] += len(row[answers])
                continue
            for question, answer in zip(questions, row[answers], strict=True):
                shares = {entry["key"]: entry["probability"] for entry in answer["distribution"]}
                predicted = [shares[key] for key in question.keys]
                tally["with gold"] += question.gold is not None
                with suppress(RowError):
                    for name, gold in question.gold_readings().items():
                        tally[name] += question.type == "score"
                        tally.update({f"{name} {k}": v for k, v in judge(predicted, gold).items()})
        return tally

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        sums = _under(chosen_formats(self.gold_format, totals)[0], totals)
        if not sums.get("judged"):
            return {}
        figures = asdict(Quality.of(sums))
        return accuracy_metrics(sums["right"], figures.pop("questions")) | figures

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        name, *rivals = chosen_formats(self.gold_format, totals)
        sums, lines = _under(name, totals), []
        if judged := sums.get("judged", 0):
            levels = f", reading levels as {name}" if totals[name] else ""
            lines += [
                ("Judged", f"{judged:,} questions with gold{levels}"),
                *Quality.of(sums).lines(),
            ]
        elif self.gold_column or totals["with gold"]:
            lines.append(("Accuracy", "no question was judged"))
        for rival in rivals:
            if (right := totals[f"{rival} right"]) != sums["right"]:
                text = f"{accuracy_text(right, judged)}, reading levels as {rival}"
                lines.insert(2, ("Or", f"{text}. Both fit, so choose with --gold-format"))
        if unusable := totals["with gold"] - judged:
            why = "is neither a key nor a map of key to probability"
            lines.append(("Not judged", f"{unusable:,} questions whose gold {why}"))
        return lines


def _under(gold_format: str, totals: Counter[str]) -> dict[str, int]:
    prefix = f"{gold_format} "
    return {key.removeprefix(prefix): n for key, n in totals.items() if key.startswith(prefix)}


def _as_struct(answer: Answer) -> dict[str, Any]:
    struct = answer | {"distribution": list(answer["distribution"].items())}
    if answer["type"] == "boolean":
        struct["value"] = json.dumps(answer["value"])
    return struct
