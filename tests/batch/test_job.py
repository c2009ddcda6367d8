import errno
import json
import os
import re
import shutil

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore._batch.store.output import OutputFolder
from prefixscore._inputs.locations import parse_location
from tests.batch.jobs import assert_complete, save_rows, some_rows, written
from tests.support import save_model, tiny_module


@pytest.fixture
def rows(tmp_path):
    return save_rows(tmp_path / "rows.parquet", 20)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_output_opens_in_the_usual_tools(score, rows, out, scorer):
    run = score(rows, "--rows-per-part", 6, "--token-logprobs")
    assert run.status == 0
    assert_complete(out, scorer, 20)
    assert len(written(out)) == 4
    columns = ["id", "prompt", "candidates", "source_file", "source_row"]
    columns += ["scores", "best", "best_candidate", "warnings", "error"]
    assert list(pd.read_parquet(out).columns) == columns
    assert pl.read_parquet(out / "*.parquet")["id"].to_list() == list(range(20))
    assert duckdb.sql(f"select count(best) from '{out}/*.parquet'").fetchall() == [(20,)]
    manifest = json.loads((out / "_manifest.json").read_text())
    described = [manifest[key] for key in ("format_version", "dtype", "mode", "kernel")]
    assert described == [4, "float32", "shared", "tiled"]
    assert re.search("^Kernel +tiled$", run.out, re.M)
    assert "20 of 20 rows" in run.err


def test_bad_rows_fail_alone_and_are_counted(score, tmp_path, out, scorer):
    prompts = ["Good", None, "None", "long " * 600, "Empty", "Only null"]
    candidates = [[" a", " b"], [" a"], [], [" a"], [""], [None]]
    pq.write_table(pa.table({"prompt": prompts, "candidates": candidates}), tmp_path / "in.parquet")
    run = score(tmp_path / "in.parquet")
    good, *bad = pq.read_table(out).to_pylist()
    causes = ["null prompt", "no candidates", "too long", "empty candidates", "empty candidates"]
    assert [row["error"].split(":")[0] for row in bad] == causes
    assert all(row["scores"] is None and row["best"] is None for row in bad)
    assert (good["error"], good["best"]) == (None, scorer.score("Good", [" a", " b"]).best)
    assert run.status == 0 and "1 done, 5 failed" in run.out
    assert all(f"{causes.count(cause)} {cause}" in run.out for cause in causes)
    assert score(tmp_path / "in.parquet", "--strict").status == 1


def test_a_job_in_which_every_row_fails_exits_with_1(score, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": null, "candidates": ["a"]}\n')
    assert score(tmp_path / "in.jsonl").status == 1


def test_template_candidates_file_and_chat(score, tmp_path, out, scorer):
    (tmp_path / "in.csv").write_text("text,n\nlate {n} \\n,007\n")
    (tmp_path / "labels.txt").write_bytes("\ufeffyes\r\n\r\nno way\r\n".encode())
    flags = ["--template", r"{{{n}}}\n{text}", "--candidates-file", tmp_path / "labels.txt"]
    affixes = ["--candidate-prefix", " ", "--candidate-suffix", r"\n"]
    assert score(tmp_path / "in.csv", *flags, *affixes, "--chat").status == 0
    expected = scorer.score(
        "user: {007}\nlate {n} \\n<|end|>\nassistant: ", [" yes\n", " no way\n"]
    )
    [row] = pq.read_table(out).to_pylist()
    assert [s["log_prob"] for s in row["scores"]] == pytest.approx([s.log_prob for s in expected])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prompt-column", "text"], "has no column 'text'; it has 'id', 'prompt'"),
        (["--model", "/no/such/model"], "no such folder"),
        (["--model", "not a name"], "cannot load the model 'not a name'"),
        (["--top-k", "0"], "--top-k must be at least 1"),
        (["--top-k", "1", "--normalize", "token"], "cannot be used with --normalize"),
        (["--template", "{prompt"], "lone brace"),
        (["--candidates-file", "/no/such/file"], "cannot read /no/such/file"),
        (["--device", "abacus"], "cannot use the device 'abacus'"),
    ],
)
def test_a_wrong_call_gets_one_message(score, rows, flags, message):
    run = score(rows, *flags)
    assert (run.status, run.err.count("\n")) == (2, 1) and message in run.err


def test_missing_and_unreadable_inputs_are_named(score, rows, tmp_path, out):
    assert "does not exist" in score(tmp_path / "nowhere").err
    (tmp_path / "torn.parquet").write_bytes(rows.read_bytes()[:-20])
    run = score(tmp_path)
    assert run.status == 2 and f"cannot read {tmp_path}/torn.parquet" in run.err
    assert not out.exists()


def test_an_input_column_is_never_overwritten(score, tmp_path, out):
    pq.write_table(some_rows(2).append_column("best", [["mine", "too"]]), tmp_path / "in.parquet")
    run = score(tmp_path / "in.parquet")
    assert run.status == 2 and "--column-prefix" in run.err
    assert score(tmp_path / "in.parquet", "--column-prefix", "lm_").status == 0
    table = pq.read_table(out)
    assert table["best"].to_pylist() == ["mine", "too"] and table["lm_best"].null_count == 0


class TestResume:
    def test_only_missing_and_damaged_parts_are_redone(self, score, rows, out, scorer):
        score(rows, "--rows-per-part", 5)
        before = written(out)
        assert score(rows).status == 0 and written(out) == before
        (out / "part-00001.parquet").unlink()
        (out / "part-00003.parquet").write_bytes(b"torn")
        run = score(rows, "--max-batch-tokens", 9, "--prefix-cache-mb", 0, "--rows-per-part", 7)
        assert "10 of these in an earlier run" in run.out
        assert_complete(out, scorer, 20)
        assert sorted(before.items() & written(out).items()) == sorted(before.items())[::2]

    def test_a_part_of_another_job_is_not_taken_for_ours(self, score, rows, out, tmp_path, scorer):
        score(rows, "--rows-per-part", 10, "--candidate-prefix", "x", output=tmp_path / "other")
        score(rows, "--rows-per-part", 10)
        shutil.copy(tmp_path / "other" / "part-00001.parquet", out)
        score(rows)
        assert_complete(out, scorer, 20)

    def test_the_stored_dtype_is_adopted(self, score, rows, out):
        score(rows, "--dtype", "bfloat16", "--prefix-cache-mb", 0)
        first = pq.read_table(out)
        (out / "part-00000.parquet").unlink()
        assert score(rows, "--prefix-cache-mb", 0).status == 0 and pq.read_table(out) == first
        assert (
            "--dtype was 'bfloat16' and is now 'float32'" in score(rows, "--dtype", "float32").err
        )

    def test_a_difference_is_named_and_nothing_is_touched(self, score, rows, out, tmp_path):
        model = save_model(tmp_path / "model", tiny_module())
        score(rows, model=model)
        before = written(out)
        assert "--normalize was None and is now 'char'" in score(rows, "--normalize", "char").err
        save_model(model, tiny_module(seed=1))
        save_rows(rows, 21)
        run = score(rows, model=model)
        assert "the model's revision was" in run.err and f"{rows} has changed" in run.err
        assert run.status == 2 and written(out) == before

    def test_a_job_that_wrote_nothing_is_not_in_the_way(self, score, rows, out, tmp_path, scorer):
        broken = save_model(tmp_path / "broken", tiny_module())
        (tmp_path / "broken" / "model.safetensors").write_bytes(b"torn")
        run = score(rows, model=broken)
        assert run.status == 2 and "cannot load the weights" in run.err
        assert score(rows).status == 0
        assert_complete(out, scorer, 20)

    def test_overwrite_removes_only_our_files(self, score, rows, out):
        score(rows, "--rows-per-part", 2)
        (out / "notes.txt").write_text("mine")
        assert score(rows, "--overwrite").status == 0
        assert list(written(out)) == ["part-00000.parquet"] and (out / "notes.txt").exists()

    def test_someone_elses_parts_are_never_replaced(self, score, rows, out):
        out.mkdir()
        shutil.copy(rows, out / "part-00000.parquet")
        assert "did not write" in score(rows, "--overwrite").err
        assert (out / "part-00000.parquet").read_bytes() == rows.read_bytes()

    def test_a_second_writer_is_refused(self, score, rows, out):
        with OutputFolder(parse_location(str(out))).locked():
            run = score(rows)
        assert run.status == 2 and "another prefixscore is writing" in run.err

    def test_a_full_disk_loses_nothing_finished(self, score, rows, out, scorer, monkeypatch):
        def fsync(_):
            if len(written(out)) == 2:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            run = score(rows, "--rows-per-part", 5)
        assert run.status == 1 and "No space left" in run.err and "to resume" in run.err
        assert len(pq.read_table(out)) == 10 and len(list(out.iterdir())) == 3
        score(rows)
        assert_complete(out, scorer, 20)

    def test_a_manifest_from_the_future_is_left_alone(self, score, rows, out):
        out.mkdir()
        (out / "_manifest.json").write_text('{"format_version": 99}')
        assert "a newer prefixscore wrote it" in score(rows).err
