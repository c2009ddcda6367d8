"""How a job is cut into parts, and how a GPU's actor overlaps them."""

import json
import random
import threading

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore._batch import parts
from prefixscore._batch.store.output import OutputFolder
from prefixscore._engine.engine import Engine
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.scan import scan_inputs
from prefixscore._model import Model, ModelOptions
from prefixscore._table import run as table_run
from prefixscore._table.schema import input_columns
from prefixscore.tasks import AudioLossTask, DecideTask, LossTask, ScoreTask
from tests.batch.jobs import assert_complete, save_rows, written
from tests.support import CASES, TEXT, read_cases

REHEARSAL = ["--device", "cpu", "--gpus-per-actor", 1]


@pytest.mark.parametrize(("shared", "own"), [(0, 5), (0, 60), (60, 5)])
def test_a_gpus_parts_have_about_as_many_tokens_whatever_the_rows(
    shared, own, score, tmp_path, monkeypatch
):
    monkeypatch.setattr(parts, "_FEWEST_TOKENS", 4000)
    monkeypatch.setattr(parts, "_MOST_TOKENS", 4000)
    draw, count = random.Random(0), 6000 // own
    header, *texts = (
        " ".join(draw.choices(TEXT.split(), k=words)) for words in [shared, *[own] * count]
    )
    rows = {"prompt": [header + text for text in texts], "candidates": [[" yes", " no"]] * count}
    pq.write_table(pa.table(rows), tmp_path / "rows.parquet")
    run = score(tmp_path / "rows.parquet", *REHEARSAL)
    computed = int(run.out.split(" in paths, ")[1].split()[0].replace(",", ""))
    assert 2500 < computed / len(written(tmp_path / "out")) < 5000


@pytest.mark.parametrize(
    ("task", "model", "row"),
    [
        (ScoreTask(), None, {"prompt": TEXT, "candidates": [TEXT]}),
        (ScoreTask(), None, {"prompt": None, "candidates": ["all rows are bad"]}),
        (LossTask(), None, {"instruction": "Say it", "response": TEXT}),
        (DecideTask(), "decision_tiny", read_cases("decisions.jsonl")[0]),
        (AudioLossTask(), "audio_tiny", {"text": "Hi", "audio_tokens": [[1] * 40] * 3}),
    ],
)
def test_parts_are_sized_without_weights_and_leave_no_gpu_idle(
    task, model, row, tiny_model, tmp_path
):
    row = {name: row[name] for name in input_columns(task) if name in row}
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(row)}\n" * 800)
    inputs = scan_inputs(parse_location(str(tmp_path / "rows.jsonl")), task)
    model = Model(ModelOptions(str(CASES / model) if model else tiny_model))
    sizes = [parts.Workload(inputs, model, task).rows_per_part(gpu_actors=n) for n in (0, 1, 4)]
    assert sizes == [32, 400, 100] and model.limits.vocabulary is None


def test_one_part_is_stored_while_the_next_is_computed_and_no_third_is_begun(
    score, tmp_path, scorer, monkeypatch
):
    monkeypatch.setattr(table_run, "_TOKENS_PER_CALL", 100)  # several batches in each part
    computed, changed, at_risk = [], threading.Condition(), []
    compute, store = Engine.score, OutputFolder.write_part

    def counted(engine, fans, top):
        scores = compute(engine, fans, top)
        with changed:
            computed.extend(fans)
            at_risk.append(len(computed) - 10 * len(written(tmp_path / "out")))
            changed.notify_all()
        return scores

    def slow(output, manifest, part, *rest):
        with changed:
            assert changed.wait_for(lambda: len(computed) >= min(10 * (part + 2), 60), 60)
        store(output, manifest, part, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(Engine, "score", counted)
        patch.setattr(OutputFolder, "write_part", slow)
        run = score(save_rows(tmp_path / "rows.parquet", 60), *REHEARSAL, "--rows-per-part", 10)
    assert run.status == 0 and max(at_risk) == 20
    assert_complete(tmp_path / "out", scorer, 60)
    paths = sum(fan.path_tokens for fan in computed)
    assert f"{paths:,} in paths" in run.out


def test_a_failing_batch_ends_an_overlapped_job_and_it_resumes(
    score, tmp_path, scorer, monkeypatch
):
    rows, compute, calls = save_rows(tmp_path / "rows.parquet", 60), Engine.score, iter(range(99))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Engine, "score", lambda *given: 1 / (next(calls) - 3) and compute(*given))
        score(rows, *REHEARSAL, "--rows-per-part", 10)
    assert 2 <= len(written(tmp_path / "out")) < 6
    assert score(rows, *REHEARSAL).status == 0
    assert_complete(tmp_path / "out", scorer, 60)
