"""What each task's rows come to: a pick among labels, or one number."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefixscore._errors import RowError
from prefixscore._report.finished import FinishedJob
from prefixscore._table.cells import IGNORED
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore.tasks import DecideTask, RerankTask, ScoreTask
from prefixscore.tasks._rerank.quality import judge

_COLUMNS = {
    "loss": "loss",
    "audio-loss": "loss",
    "perplexity": "loss",
    "pairs": "margin",
    "samples audio": "length",
}
_SHOWN_CHARACTERS = 240


@dataclass(frozen=True, slots=True)
class Label:
    question: str
    text: str
    position: int


@dataclass(frozen=True, slots=True)
class Observation:
    row: int
    """In its table."""
    value: float
    """For a pick, its probability."""
    picked: Label | None = None
    gold: Label | None = None
    """Of several right candidates, the picked one if it is among them."""
    right: bool | None = None
    offered: Sequence[Any] = ()
    """What it was picked from."""


def value_name(job: FinishedJob) -> str | None:
    """What an observation's value is, or None if this task has none."""
    task = job.task
    if isinstance(task, ScoreTask | DecideTask):
        return "confidence"
    if isinstance(task, RerankTask):
        return "nDCG@10" if task.gold_column else "top relevance"
    if task.name == "samples instruction":
        return "labelled tokens"
    return job.measure or _COLUMNS.get(task.name)


def observe(job: FinishedJob, table: pa.Table) -> Iterator[Observation]:
    """`table` holds good rows, and the job's gold format is settled."""
    if isinstance(job.task, ScoreTask):
        yield from _picks(job, job.task, table)
    elif isinstance(job.task, DecideTask):
        yield from _answers(job, job.task, table)
    elif value_name(job):
        judged = job.task.name == "pairs"
        for row, value in enumerate(_values(job, table)):
            if value is not None:
                yield Observation(row, value, right=value > 0 if judged else None)


def described(job: FinishedJob, table: pa.Table, seen: Observation) -> dict[str, Any]:
    """An observation with where its row came from, and the two ends of the row's text."""
    row = table.slice(seen.row, 1)
    cells = read_rows(row, job.task.prompt_columns())[0].values()
    texts = (
        c if isinstance(c, str) else json.dumps(c, ensure_ascii=False, default=str)
        for c in cells
        if c is not None
    )
    text, half = " | ".join(texts), _SHOWN_CHARACTERS // 2
    labels = {"picked": seen.picked, "gold": seen.gold}
    return {
        **{name: job.added(row, name)[0].as_py() for name in ("source_file", "source_row")},
        "text": text
        if len(text) <= 2 * half
        else f"{text[: half // 2]} ... {text[-half * 3 // 2 :]}",
        "value": seen.value,
        **({"question": seen.picked.question} if seen.picked and seen.picked.question else {}),
        **{name: label.text for name, label in labels.items() if label},
    }


def _picks(job: FinishedJob, task: ScoreTask, table: pa.Table) -> Iterator[Observation]:
    scores, bests = job.added(table, "scores").combine_chunks(), job.added(table, "best").to_numpy()
    confidences = scores.values.field("probability").take(scores.offsets.to_numpy()[:-1] + bests)
    rows = read_rows(table, input_columns(task))
    for index, (row, best, value) in enumerate(
        zip(rows, bests.tolist(), confidences.to_pylist(), strict=True)
    ):
        found, candidates = task.labelled_candidates(row)
        picked = Label("", str(candidates[best]).strip(), best)
        if not (rights := found.get(task.gold_format)):
            yield Observation(index, value, picked, offered=candidates)
        elif any(candidates[right] == candidates[best] for right in rights):
            yield Observation(index, value, picked, picked, True, candidates)
        else:
            gold = Label("", str(candidates[rights[0]]).strip(), rights[0])
            yield Observation(index, value, picked, gold, False, candidates)


def _answers(job: FinishedJob, task: DecideTask, table: pa.Table) -> Iterator[Observation]:
    rows, answers = read_rows(table, input_columns(task)), job.added(table, "answers").to_pylist()
    for index, (row, own) in enumerate(zip(rows, answers, strict=True)):
        try:
            questions = task.labelled_questions(row)
        except RowError:
            continue
        for question, answer in zip(questions, own, strict=True):
            shares = {entry["key"]: entry["probability"] for entry in answer["distribution"]}
            labels = [Label(question.id, text, n) for n, text in enumerate(question.descriptions)]
            predicted = [shares[key] for key in question.keys]
            best = labels[predicted.index(max(predicted))]
            seen = Observation(index, max(predicted), best, offered=question.descriptions)
            with suppress(RowError, KeyError):
                gold = question.gold_readings()[task.gold_format]
                right = gold[best.position] == max(gold)
                truth = best if right else labels[gold.index(max(gold))]
                seen = replace(seen, gold=truth, right=right)
            yield seen


def _values(job: FinishedJob, table: pa.Table) -> list[Any]:
    if column := job.measure or _COLUMNS.get(job.task.name):
        return job.added(table, column).to_pylist()
    if not isinstance(job.task, RerankTask):
        return [
            pc.sum(pc.not_equal(row.values, IGNORED)).as_py() for row in job.added(table, "labels")
        ]
    if not (gold := job.task.gold_column):
        return list(map(max, job.added(table, "relevance").to_pylist()))
    rankings = zip(read_rows(table, [gold]), job.added(table, "ranking").to_pylist(), strict=True)
    return [judge(row.get(gold), ranking).get("ndcg") for row, ranking in rankings]
