"""Each task's stored rows, read as observations."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from prefixscore._errors import RowError
from prefixscore._labels.counts import bare
from prefixscore._labels.metrics import right_candidates
from prefixscore._labels.observation import Observation, Offer
from prefixscore._labels.tags import confidence_in
from prefixscore._labels.trec import DOCUMENT_IDS, QRELS
from prefixscore._report.finished import FinishedJob
from prefixscore._table.cells import IGNORED
from prefixscore._table.rows import read_rows
from prefixscore._table.schema import input_columns
from prefixscore._text.messages import holds_messages
from prefixscore._text.template import is_media
from prefixscore.tasks import DecideTask, RerankTask, ScoreTask
from prefixscore.tasks._decide.judging import read_answer

CONFIDENCE, NDCG, TOTAL_LOSS = "confidence", "nDCG@10", "total_loss"
_COLUMNS = {
    "loss": "loss",
    "audio-loss": "loss",
    "perplexity": "loss",
    "pairs": "margin",
    "samples audio": "length",
}
_SHOWN_CHARACTERS = 240
_IMAGE, _DATA_URL = "[image]", re.compile(r"data:[\w/+.-]*;base64,[\w+/=-]*")


def makes_picks(job: FinishedJob) -> bool:
    return isinstance(job.task, ScoreTask | DecideTask)


def value_name(job: FinishedJob) -> str | None:
    """What an observation's value is, or None if this job has none."""
    task = job.task
    if makes_picks(job):
        # Earlier releases stored shares of the kept candidates alone, which are no confidences.
        return None if getattr(task, "top_k", None) else CONFIDENCE
    if isinstance(task, RerankTask):
        if task.gold_column == QRELS and DOCUMENT_IDS in job.manifest.columns:
            return NDCG
        return f"{NDCG} among the listed documents" if task.gold_column else "top relevance"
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
                yield Observation(row, value, value > 0 if judged else None)


def observe_by_row(job: FinishedJob, table: pa.Table) -> list[list[Observation]]:
    """The same for a table of any rows. One that failed has none."""
    good = pc.indices_nonzero(pc.is_null(job.added(table, "error"))).to_pylist()
    found: list[list[Observation]] = [[] for _ in range(len(table))]
    for seen in observe(job, job.good_rows(table)):
        found[good[seen.row]].append(seen._replace(row=good[seen.row]))
    return found


def confidences(job: FinishedJob, table: pa.Table) -> pa.Array:
    """The probability of each row's pick or, where it has several questions, the lowest."""
    if isinstance(job.task, DecideTask):
        found = observe_by_row(replace(job, task=job.task.settled(Counter())), table)
        return pa.array([min((s.value for s in own), default=None) for own in found], pa.float64())
    scores, bests = (job.added(table, name).combine_chunks() for name in ("scores", "best"))
    return scores.values.field("probability").take(pc.add(scores.offsets[:-1], bests))


def described(job: FinishedJob, table: pa.Table, seen: Observation) -> dict[str, Any]:
    """An observation with where its row came from, and the two ends of the row's text."""
    row = table.slice(seen.row, 1)
    cells = read_rows(row, job.task.prompt_columns())[0].values()
    text, half = " | ".join(_shown(c) for c in cells if c is not None), _SHOWN_CHARACTERS // 2
    if len(text) > 2 * half:
        text = f"{text[: half // 2]} ... {text[-half * 3 // 2 :]}"
    file, number = (job.added(row, name)[0].as_py() for name in ("source_file", "source_row"))
    return {
        "source_file": file,
        "source_row": number,
        "row_name": job.row_name(file, number),
        "text": text,
        "value": seen.value if value_name(job) else None,
        **seen.offer.asked,
        **({"picked": seen.text_of(seen.picked)} if seen.offer.labels else {}),
        **({"gold": seen.text_of(seen.truth)} if seen.has_gold else {}),
    }


def cell_text(cell: object) -> str:
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _shown(cell: Any) -> str:
    """An image is named by its path, or else only noted."""
    if isinstance(cell, list) and cell and not holds_messages(cell) and is_media(cell):
        return ", ".join(map(_shown, cell))
    if isinstance(cell, dict) and is_media(cell) and cell.keys() <= {"bytes", "path"}:
        return str(cell.get("path") or _IMAGE)
    return _IMAGE if isinstance(cell, bytes) else _DATA_URL.sub(_IMAGE, cell_text(cell))


def _picks(job: FinishedJob, task: ScoreTask, table: pa.Table) -> Iterator[Observation]:
    rows, bests = read_rows(table, input_columns(task)), job.added(table, "best").to_pylist()
    for index, (row, best, value) in enumerate(
        zip(rows, bests, confidences(job, table).to_pylist(), strict=True)
    ):
        rights, candidates = task.right_candidates(row)
        offer, right = Offer(bare(candidates)), best in rights if rights else None
        yield Observation(index, value or 0, right, best, dict.fromkeys(rights, 1), offer)


def _answers(job: FinishedJob, task: DecideTask, table: pa.Table) -> Iterator[Observation]:
    rows, answers = read_rows(table, input_columns(task)), job.added(table, "answers").to_pylist()
    for index, (row, own) in enumerate(zip(rows, answers, strict=True)):
        try:
            questions = task.labelled_questions(row)
        except RowError:  # another job may still lend it gold
            questions = task.unlabelled_questions(row)
        for question, answer in zip(questions, own, strict=True):
            (predicted, picked), weights = read_answer(question, answer), task.gold_of(question)
            gold = {place: weight for place, weight in enumerate(weights or ()) if weight}
            if isinstance(picked, tuple):
                confidence, is_right = confidence_in(predicted, picked), {*picked} == {*gold}
            else:
                confidence, is_right = predicted[picked], picked in right_candidates(gold)
            texts = tuple(question.descriptions), tuple(question.keys), question.id, question.text
            right = is_right if weights else None
            yield Observation(index, confidence, right, picked, gold, Offer(*texts))


def _values(job: FinishedJob, table: pa.Table) -> list[Any]:
    if job.measure == TOTAL_LOSS:
        return pc.multiply(job.added(table, "loss"), job.added(table, "num_tokens")).to_pylist()
    if column := job.measure or _COLUMNS.get(job.task.name):
        return job.added(table, column).to_pylist()
    if not isinstance(job.task, RerankTask):
        return [
            pc.sum(pc.not_equal(row.values, IGNORED)).as_py() for row in job.added(table, "labels")
        ]
    if job.task.gold_column:
        return list(job.task.ndcgs(table))
    return list(map(max, job.added(table, "relevance").to_pylist()))
