"""Whatever the input does, nothing is lost and nothing wrong is stored."""

import json
import logging
import os
import sys
from unittest import mock

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore import RowError, Scorer
from prefixscore._batch.store.output import OutputFolder
from prefixscore._cli.app import main
from prefixscore._text.tokenizer import Tokenizer
from prefixscore.tasks import InstructionSamplesTask, LossTask
from tests.batch.jobs import assert_complete, log_probs, save_rows, some_rows, written
from tests.processes import eventually, started
from tests.support import CASES, TEXT, near

HUGE = f"{TEXT}\n" * 12_000
WITHOUT_RAY = """
import sys
sys.modules.update(ray=None, fastapi=None, pydantic=None, psutil=None)
import prefixscore
assert "torch" not in sys.modules
assert prefixscore.Scorer(sys.argv[-1]).score("a", ["b"]).best == 0
del sys.modules["pydantic"]  # typer needs it
from prefixscore._cli.app import main
main()
"""


def same_size_and_time(file):
    stat = file.stat()
    file.write_bytes(file.read_bytes().replace(b"Route", b"Label"))
    os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))


CHANGES = {
    "same size and time": same_size_and_time,
    "lines deleted": lambda file: file.write_text("".join(file.read_text().splitlines(True)[4:])),
    "emptied": lambda file: file.write_text(""),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_an_input_that_is_saved_during_the_run(
    change, suffix, score, scorer, tmp_path, monkeypatch
):
    file, frame = tmp_path / f"in.{suffix}", some_rows(12).to_pandas()
    frame["candidates"] = frame["candidates"].map(lambda cell: json.dumps(list(cell)))
    file.write_text(
        frame.to_csv() if suffix == "csv" else frame.to_json(orient="records", lines=True)
    )
    original, write_part = file.read_bytes(), OutputFolder.write_part

    def write_and_change(folder, manifest, part, *rest):
        write_part(folder, manifest, part, *rest)
        if part == 1:
            CHANGES[change](file)

    with monkeypatch.context() as patch:
        patch.setattr(OutputFolder, "write_part", write_and_change)
        run = score(file, "--rows-per-part", "3")
    assert run.status == 2 and "changed while the job was running" in run.err
    assert len(written(tmp_path / "out")) == 2
    file.write_bytes(original)
    assert "6 of these in an earlier run" in score(file).out
    assert log_probs(pq.read_table(tmp_path / "out")) == near(log_probs(scorer(some_rows(12))))


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of all the texts that are tokenised."""
    lengths, ids = [], Tokenizer.ids
    monkeypatch.setattr(
        Tokenizer, "ids", lambda t, texts: lengths.extend(map(len, texts)) or ids(t, texts)
    )
    return lengths


def test_a_huge_text_is_refused_or_cut_without_being_tokenised(scorer, tokenised):
    question = {"question": "Late?", "type": "boolean"}
    for call in (
        lambda: scorer.score(HUGE, [" a"]),
        lambda: scorer.score(HUGE, [" a"], chat=True),
        lambda: scorer.score("a", [" a", HUGE], truncate="left"),
        lambda: scorer.decide(HUGE, [question]),
        lambda: scorer.decide("a", [question | {"question": HUGE}]),
        lambda: Scorer(CASES / "decision_tiny").decide(HUGE, [question]),
    ):
        with pytest.raises(RowError, match=r"too long: .* \d+ tokens .* context is \d+"):
            call()
    cut, short = (scorer.score(text, [" a"], truncate="left") for text in (HUGE, HUGE[-9000:]))
    assert cut[0].log_prob == near(short[0].log_prob) and "characters and" in cut.warnings[0]
    assert sum(tokenised) < len(HUGE)


def test_a_huge_instruction_or_response(tiny_model, tokenised):
    table = pa.table({"instruction": [HUGE, "Say", "Say"], "response": ["a", HUGE, HUGE[:9000]]})
    samples = Scorer(tiny_model, task=InstructionSamplesTask())(table).to_pylist()
    assert (
        samples[0]["error"].startswith("no labels") and samples[1]["labels"] == samples[2]["labels"]
    )
    errors = Scorer(tiny_model, task=LossTask())(table)["error"].to_pylist()
    assert all(error.startswith("too long") for error in errors) and sum(tokenised) < len(HUGE)


def test_a_row_over_the_limit_fails_alone(score, tmp_path, tokenised):
    table = pa.table({"prompt": ["a", HUGE, "b"], "candidates": [[" a"]] * 3})
    pq.write_table(table, tmp_path / "in.parquet")
    assert score(tmp_path / "in.parquet", "--max-row-mb", "1", "--truncate", "left").status == 0
    first, error, last = pq.read_table(tmp_path / "out")["error"].to_pylist()
    assert (first, last) == (None, None) and "--max-row-mb is 1" in error and max(tokenised) < 1000
    assert "--max-row-mb was 1" in score(tmp_path / "in.parquet", "--truncate", "left").err


def test_scoring_needs_no_ray_and_a_killed_job_resumes(score, scorer, tiny_model, tmp_path):
    rows, out = save_rows(tmp_path / "rows.parquet", 500), tmp_path / "out"
    arguments = ["score", rows, out, "--rows-per-part", 10, "--no-ray", "--model", tiny_model]
    with started([sys.executable, "-c", WITHOUT_RAY, *arguments]) as job:
        eventually(lambda: len(written(out)) >= 2, job)
        job.kill()
    kept = written(out)
    assert len(pq.read_table(out)) == 10 * len(kept) < 500

    assert f"{10 * len(kept)} of these in an earlier run" in score(rows).out
    assert kept.items() < written(out).items()
    assert_complete(out, scorer, 500)


def test_an_output_that_cannot_be_removed_is_named(score, tmp_path):
    source = save_rows(tmp_path / "in.parquet", 2)
    score(source)
    (part := tmp_path / "out/part-00000.parquet").unlink()
    (part / "kept").mkdir(parents=True)  # a read-only folder would not stop the superuser
    run = score(source, "--overwrite")
    assert run.status == 2 and f"cannot remove {part}" in run.err


def test_a_limit_reads_only_the_files_that_it_needs(score, scorer, tmp_path):
    (tmp_path / "in").mkdir()
    save_rows(tmp_path / "in/a.parquet", 9)
    (tmp_path / "in/b.parquet").write_text("damaged")
    assert score(tmp_path / "in", "--limit", "5").status == 0
    assert log_probs(pq.read_table(tmp_path / "out")) == near(log_probs(scorer(some_rows(9)[:5])))
    assert "--limit was 5 and is now 6" in score(tmp_path / "in", "--limit", "6").err


@pytest.mark.parametrize(
    ("command", "row", "shown"),
    [
        ("score --chat", {"prompt": "Late?", "candidates": ["no"]}, "\\nassistant: ' ("),
        ("score", {"prompt": "The parcel", "candidates": [" is a"]}, "'⟦ is⟧⟦ a⟧'"),
        ("score", {"prompt": HUGE[:9000], "candidates": [" a"]}, "the model's context is 512"),
        ("loss", {"instruction": "Say", "output": " a"}, "### Response:\\n⟦ a⟧'"),
        (
            "decide",
            {"state": "Late", "questions": [{"question": "So?", "options": ["a", "b"]}]},
            "⟦ a⟧",
        ),
    ],
)
def test_a_preview_loads_no_weights_and_writes_nothing(
    command, row, shown, cli, tiny_model, tmp_path
):
    (tmp_path / "model").mkdir()
    for name in set(os.listdir(tiny_model)) - {"model.safetensors"}:
        (tmp_path / "model" / name).symlink_to(f"{tiny_model}/{name}")
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(row)}\n" * 5)
    arguments = *command.split(), tmp_path / "in.jsonl", "--model", tmp_path / "model"
    run = cli(*arguments, tmp_path / "out", "--preview")
    assert run.status == 0 and run.out.count(shown) == 3, run.out + run.err
    assert cli(*arguments, "--preview").out == run.out and not (tmp_path / "out").exists()
    assert "OUTPUT is missing" in cli(*arguments).err


def test_mistakes_get_one_word_each(tiny_model, tmp_path, cli, capsys):
    (tmp_path / "in").mkdir()
    for name in "abcd":
        (tmp_path / f"in/{name}.csv").write_text("prompt\nLe café est très bon\n", "cp1252")
    (tmp_path / "labels.txt").write_text("late\nfine\n")
    flags = ["--candidates-file", tmp_path / "labels.txt", "--top-k", "1", "--top-k=2", "--preview"]
    command = ["prefixscore", "score", tmp_path / "in", "--model", tiny_model, *flags, "--limit=4"]
    with (
        mock.patch("sys.argv", list(map(str, command))),
        mock.patch("signal.signal"),
        mock.patch.multiple(logging.getLogger("prefixscore"), handlers=[], propagate=True),
        pytest.raises(SystemExit),
    ):
        main()
    notes = capsys.readouterr().err
    assert "--top-k is given twice: '2' replaces '1'" in notes
    assert notes.count("cp1252") == 1 and "a.csv and 3 more" in notes
    assert cli("--version").out.startswith("prefixscore 0.")
