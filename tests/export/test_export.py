"""`export`, on real jobs of a tiny model."""

import csv
import io
import json
import math
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import pytrec_eval
from pyarrow import fs as pafs

import prefixscore
from prefixscore import UsageError
from prefixscore._export import export as exporting
from prefixscore._export import target, writers
from prefixscore._inputs.locations import parse_location
from prefixscore.tasks import DecideTask, RerankTask
from tests.cluster.test_pipeline import bucket  # noqa: F401
from tests.inputs.test_beir import QRELS, by_trec_eval, write_benchmark
from tests.support import CASES
from tests.tasks.support import read_output, write_rows

RUN = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =A1", "\tx", "\uff1dA1"]
SAFE = ["-1.5", "+3e2", "a=b", "-", 'He said "no",\nand left', "é", ""]
MIXED = [1, "=one", {"a": [2.5]}, None]
ROWS = [
    {
        "id": n,
        "prompt": None if n in (3, 9) else f"Day {n * 7 % 10} is",
        "candidates": [" late", " a day", " yes"],
        "note": (RUN + SAFE + ["x"] * 2)[n - (n > 3) - (n > 9)],
        "Note": n % 2 == 0,
        "=odd name": MIXED[n % 4] if n < 4 else None,
        "size": math.inf if n == 1 else n / 4,
    }
    for n in range(16)
]


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    def job(rows, name="in.jsonl", **flags):
        folder = tmp_path_factory.mktemp("export")
        if isinstance(rows, pa.Table):
            pq.write_table(rows, source := folder / "in.parquet")
        else:
            source = write_rows(folder / name, rows)
        prefixscore.run(source, folder / "out", model=tiny_model, no_ray=True, **flags)
        return folder / "out"

    return job


@pytest.fixture(scope="module")
def job(run):
    """Its parts are not in the input's order."""
    return run(ROWS, rows_per_part=5, group_prefixes=True)


@pytest.fixture(scope="module")
def good(job):
    rows = sorted((row for row in read_output(job) if not row["error"]), key=lambda row: row["id"])
    return [row | {"confidence": row["scores"][row["best"]]["probability"]} for row in rows]


@pytest.fixture
def lines(tmp_path):
    """Exports as JSON Lines, and gives the rows."""

    def export(job, **options):
        prefixscore.export(job, tmp_path / "rows.jsonl", **options)
        text = (tmp_path / "rows.jsonl").read_text()
        return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]

    return export


def test_parquet_has_the_good_rows_in_input_order(job, good, tmp_path, monkeypatch):
    monkeypatch.setattr("prefixscore._export.rows._MOST_ROWS_AT_ONCE", 2)
    monkeypatch.setattr(writers, "_BYTES_IN_A_ROW_GROUP", 1)
    done = prefixscore.export(job, tmp_path / "all.parquet")
    assert (done.rows, done.total, done.failed) == (14, 16, 2)
    assert [row["id"] for row in read_output(job)] != sorted(row["id"] for row in ROWS)
    table = pq.read_table(tmp_path / "all.parquet")
    assert table.to_pylist() == good
    assert table.schema.field("=odd name").metadata == {b"prefixscore.encoding": b"json"}


def test_json_lines_have_the_values_that_went_in(job, good, lines):
    own = [
        {"=odd name": ROWS[r["id"]]["=odd name"]} | ({"size": None} if r["id"] == 1 else {})
        for r in good
    ]
    assert lines(job) == [row | changed for row, changed in zip(good, own, strict=True)]
    failed = lines(job, keep_failed=True, where="error IS NOT NULL", columns=["id", "confidence"])
    assert failed == [{"id": 3, "confidence": None}, {"id": 9, "confidence": None}]


def test_a_csv_cell_that_would_run_stays_text(cli, job, good, tmp_path):
    done = cli("export", job, tmp_path / "all.CSV")
    assert "14 written, from a job of 16" in done.out and "Left out  2 failed" in done.out
    assert f"{len(RUN) + 2} cells that a spreadsheet would run" in done.out
    with open(tmp_path / "all.CSV", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["note"] for row in rows] == [f"'{text}" for text in RUN] + SAFE
    assert [row["'=odd name"] for row in rows[:4]] == ["1", "'=one", '{"a":[2.5]}', ""]
    assert [json.loads(row["scores"]) for row in rows] == [row["scores"] for row in good]
    assert [float(row["confidence"]) for row in rows] == [row["confidence"] for row in good]


def test_sql_chooses_the_rows_and_columns(job, good, lines):
    def ids(**options):
        return [row["id"] for row in lines(job, **options)]

    middle = np.median([row["confidence"] for row in good])
    sure = [row["id"] for row in good if row["confidence"] > middle]
    assert ids(where=f"confidence > {middle}") == sure
    assert ids(where="confidence > (SELECT median(confidence) FROM job)") == sure
    assert ids(order_by="id % 2 DESC -- odd first", limit=6) == [1, 5, 7, 11, 13, 15]
    assert ids(where="\"=odd name\" ->> '$.a[0]' = '2.5'") == [2]
    assert ids(where="false") == []
    assert lines(job, columns="=odd name, Note", limit=1) == [{"=odd name": 1, "Note": True}]
    found = lines(job, columns="id + 1 AS next, unnest(candidates) AS label", limit=1)
    assert found == [{"next": 1, "label": label} for label in ROWS[0]["candidates"]]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--where", "nope > 1"], "--where 'nope > 1': Referenced column \"nope\" not found. The"),
        (["--where", "id >"], "--where 'id >': syntax error"),
        (["--where", "id > 1; DROP VIEW job"], "--where 'id > 1; DROP"),
        (["--where", "note::INT > 1"], "--where 'note::INT > 1': Could not convert string"),
        (["--where", "id IN (FROM 'rows.csv')"], "--where"),
        (["--order-by", "nope"], "--order-by 'nope'"),
        (["--columns", "id, nope"], "--columns 'id, nope'"),
        (["--columns", "id, id"], "gives 'id' twice"),
    ],
)
def test_bad_sql_is_named_and_the_file_stays(flags, message, cli, job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.csv").write_text("id\n1\n")
    done = cli("export", job, "rows.csv", *flags)
    assert done.status == 2 and message in done.err
    assert os.listdir() == ["rows.csv"] and (tmp_path / "rows.csv").read_text() == "id\n1\n"


def test_a_damaged_part_or_a_full_disk_leaves_the_file_as_it_was(cli, job, tmp_path, monkeypatch):
    (file := tmp_path / "rows.parquet").write_text("Old")
    file.chmod(0o600)
    copy = shutil.copytree(job, tmp_path / "copy")
    shutil.copy(copy / "part-00000.parquet", copy / "part-00002.parquet")
    done = cli("export", copy, file)
    assert done.status == 2 and done.err.startswith(f"prefixscore: {copy}/part-00002.parquet is a")
    with monkeypatch.context() as patch:
        patch.setattr(target, "open", lambda *_: io.FileIO("/dev/full", "w"), raising=False)
        done = cli("export", job, file)
    assert done.status == 1 and "No space left" in done.err
    assert file.read_text() == "Old" and sorted(os.listdir(tmp_path)) == ["copy", "rows.parquet"]
    (link := tmp_path / "link.parquet").symlink_to(file)
    assert cli("export", job, link).status == 0 and link.is_symlink()
    assert pq.read_metadata(file).num_rows == 14 and file.stat().st_mode & 0o777 == 0o600


def test_a_file_that_would_do_harm_is_refused(job, tmp_path):
    (tmp_path / "folder.csv").mkdir()
    for file, message in [
        (job.parent / "in.jsonl", "is an input of that job"),
        (job / "all.parquet", "for a part of a job"),
        (tmp_path / "rows.xlsx", r"must end in one of \.csv"),
        (tmp_path / "no" / "rows.csv", "there is no folder"),
        (tmp_path / "folder.csv", "not a plain file"),
        (tmp_path / "run.trec", "only a rerank job"),
    ]:
        with pytest.raises(UsageError, match=message):
            prefixscore.export(job, file)


def test_a_sort_that_does_not_fit_gets_more_memory(job, lines, monkeypatch):
    monkeypatch.setattr(exporting, "_MEMORY", ("1MB", "48MB"))
    wide = "repeat(prompt, 20000)"
    assert len(lines(job, order_by=wide, columns="id")) == 14
    monkeypatch.setattr(exporting, "_MEMORY", ("1MB",))
    with pytest.raises(prefixscore.RunError, match="needs more than 1MB"):
        lines(job, order_by=wide, columns="id")


def test_confidence_is_the_picks_and_never_taken_for_the_inputs(run, lines):
    half = pa.array([[0.5]], pa.list_(pa.float16()))
    table = pa.table({"prompt": ["It is"], "candidates": [[" a", " b"]], "confidence": half})
    job = run(table, column_prefix="our_")
    [row] = lines(job, where="job.confidence[1] = 0.5 AND pick_confidence > 0")
    assert row["pick_confidence"] == row["our_scores"][row["our_best"]]["probability"]
    with pytest.raises(UsageError, match=r"Write job\.confidence for that one, or pick_confidence"):
        lines(job, where="confidence > 0.9")
    with pytest.raises(UsageError, match="--top-k has no probabilities"):
        lines(CASES / "output_v3_top_k", order_by="confidence")


def test_the_confidence_of_several_answers_is_the_lowest(run, lines):
    questions = [{"type": "boolean", "question": text} for text in ("Late?", "A refund?")]
    rows = [{"state": state, "questions": questions} for state in ("It is late", None)]
    row, failed = lines(run(rows, task=DecideTask()), keep_failed=True)
    shares = [max(own["probability"] for own in one["distribution"]) for one in row["answers"]]
    assert row["confidence"] == min(shares) < max(shares) and failed["confidence"] is None


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_a_job_of_any_release_exports(version, lines):
    assert [row["source_row"] for row in lines(CASES / f"output_v{version}")] == list(range(6))


def test_a_sampled_job_streams_or_is_sorted(run, lines, tmp_path):
    job = run([row | {"prompt": "It is"} for row in ROWS], sample=7, rows_per_part=2)
    ids = [row["id"] for row in read_output(job)]
    assert lines(job, columns="id", where=f"id != {ids[2]}", limit=3) == [
        {"id": ids[n]} for n in (0, 1, 3)
    ]
    assert [row["id"] for row in lines(job, order_by="id DESC")] == ids[::-1]
    with pytest.raises(UsageError, match=r"--columns 'note::INT': Could not convert"):
        lines(job, columns="note::INT")
    (copy := shutil.copytree(job, tmp_path / "copy")).joinpath("part-00003.parquet").unlink()
    with pytest.raises(UsageError, match=rf"^{copy}/part-00003.parquet is missing"):
        lines(copy)


def test_a_trec_run_has_the_jobs_figures(cli, tiny_model, tmp_path):
    folder, out = write_benchmark(tmp_path / "beir"), tmp_path / "out"
    task, flags = RerankTask(template="{query} {document}"), {"model": tiny_model, "no_ray": True}
    metrics = prefixscore.run(
        folder, out, task=task, run=folder / "run.trec", depth=12, **flags
    ).metrics
    assert cli("export", out, tmp_path / "ours.trec").status == 0
    text = (tmp_path / "ours.trec").read_text().splitlines()
    found = by_trec_eval(QRELS, pytrec_eval.parse_run(text))
    assert found == pytest.approx([metrics["ndcg_at_10"], metrics["mrr"]])
    ranks, scores = zip(*(map(float, line.split()[3:5]) for line in text[:12]), strict=True)
    assert list(ranks) == list(range(1, 13)) and list(scores) == pytest.approx(sorted(scores)[::-1])
    assert "is an input" in cli("export", out, folder / "run.trec").err
    assert "fixed columns" in cli("export", out, tmp_path / "a.trec", "--columns=query").err


def test_rows_with_no_ids_are_numbered_and_bad_ids_refused(run, tmp_path, caplog):
    row, file = {"query": "Late?", "documents": ["It is", "No"]}, tmp_path / "run.trec"
    prefixscore.export(job := run([row], task=RerankTask()), file)
    found = [line.split()[:3] for line in file.read_text().splitlines()]
    assert found == [["0", "Q0", str(n)] for n in read_output(job)[0]["ranking"]]
    assert "no query_id or document_ids" in caplog.text
    job = run([row | {"document_ids": ids} for ids in (["a b", "c"], ["a"])], task=RerankTask())
    for number, message in enumerate(["cannot hold the id 'a b'", "one id of its own"]):
        with pytest.raises(UsageError, match=message):
            prefixscore.export(job, file, where=f"source_row = {number}")


def test_a_job_in_a_store_exports_to_a_store(bucket, job, good):  # noqa: F811
    store = parse_location(bucket)
    pafs.copy_files(str(job), "data/out", destination_filesystem=store.fs)
    prefixscore.export(f"{bucket}/out", file := f"{bucket}/all.parquet")
    with pytest.raises(UsageError, match="Could not convert"):
        prefixscore.export(f"{bucket}/out", file, where="note::INT > 1")
    assert pq.read_table("data/all.parquet", filesystem=store.fs).to_pylist() == good


def test_an_output_that_is_named_like_a_file_is_refused(score, tmp_path):
    source = write_rows(tmp_path / "rows.jsonl", ROWS[:1])
    done = score(source, output=tmp_path / "out.csv")
    assert done.status == 2 and "prefixscore export FOLDER out.csv" in done.err
    assert not (tmp_path / "out.csv").exists()
    assert score(source, output=f"{tmp_path}/out.parquet/").status == 0
    assert "in an earlier run" in score(source, output=tmp_path / "out.parquet").out
