"""What each release stored. A case is named after its format, and is never made again."""

import json
import shutil
from dataclasses import replace

import pyarrow.parquet as pq
import pytest

from prefixscore import Scorer
from prefixscore._batch.output import OutputFolder
from prefixscore._inputs.locations import parse_location
from prefixscore._text.tokenizer import Tokenizer
from tests.batch.jobs import log_probs, written
from tests.support import CASES, near, save_model, tiny_module, tiny_tokenizer


@pytest.mark.parametrize("case", ["output_v1", "output_v3"])
def test_a_finished_output_stays_readable(case):
    output = OutputFolder(parse_location(str(CASES / case)))
    manifest = output.read_manifest()
    parts = [output.read_part(manifest, part) for part in range(manifest.parts)]
    assert [len(part) for part in parts] == [4, 2]
    assert parts[0]["scores"][0][0]["num_tokens"].as_py() == 1


@pytest.fixture
def resume(cli, tmp_path, monkeypatch):
    """Runs the command that began a stored job, whose input has the same path on any machine."""
    shutil.copytree(CASES / "unfinished_v1", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    revision = json.loads((tmp_path / "float32" / "_manifest.json").read_text())["revision"]
    model = ["--model", "distilbert/distilgpt2", "--revision", revision, "--no-ray"]
    return lambda *more, source="rows.jsonl": cli(
        "score", f"/proc/self/cwd/{source}", *more, *model
    )


def test_an_unfinished_job_resumes_in_its_own_format(resume, tmp_path):
    out = tmp_path / "float32"
    manifest, kept = (out / "_manifest.json").read_text(), written(out)
    run = resume(out)
    assert run.status == 0 and "6 done, 0 failed (4 of these in an earlier run)" in run.out
    assert kept.items() < written(out).items()
    assert (out / "_manifest.json").read_text().replace("forest, since ", "") == manifest
    table, finished = pq.read_table(out), pq.read_table(CASES / "output_v1")
    assert table.schema == finished.schema and log_probs(table) == near(log_probs(finished))


def test_a_grouped_job_resumes_in_the_order_that_it_began_in(resume, tmp_path):
    stored, out = CASES / "output_v3", tmp_path / "grouped"
    shutil.copytree(stored, out, ignore=shutil.ignore_patterns("*00001*", "_SUCCESS", "_summary*"))
    run = resume(out, "--group-prefixes", "--gold-column=gold")
    assert run.status == 0 and "6 done, 0 failed (4 of these in an earlier run)" in run.out
    table, finished = pq.read_table(out), pq.read_table(stored)
    assert table["source_row"] == finished["source_row"]
    assert table.schema == finished.schema and log_probs(table) == near(log_probs(finished))
    summary, expected = (json.loads((job / "_summary.json").read_text()) for job in (out, stored))
    assert summary["metrics"] == near(expected["metrics"])


def test_an_unfinished_job_with_rounded_logits_is_refused_but_a_finished_one_reports(
    resume, tmp_path
):
    out = tmp_path / "bfloat16"
    run = resume(out, "--gold-column", "gold")
    assert run.status == 0 and "Accuracy" in run.out
    (out / "part-00001.parquet").unlink()
    kept, run = written(out), resume(out)
    assert run.status == 2 and "logits were rounded to bfloat16" in run.err
    assert written(out) == kept


@pytest.mark.parametrize("case", ["head_v1", "head_v2"])
def test_a_fitted_head_gives_the_answers_that_it_gave(case):
    scorer = Scorer(CASES / "decision_tiny", head=CASES / case)
    stored = json.loads((CASES / case / "example.json").read_text())
    answers = scorer.decide(stored["state"], stored["questions"])
    for answer, expected in zip(answers, stored["answers"], strict=True):
        assert answer["distribution"] == near(expected["distribution"])


def test_an_unfinished_job_that_garbled_its_input_is_refused(resume, tmp_path):
    shutil.copy(CASES / "inputs" / "cyrillic.csv", tmp_path)
    run = resume(tmp_path / "cyrillic", source="cyrillic.csv")
    assert run.status == 2 and "cyrillic.csv in another encoding" in run.err
    assert resume(tmp_path / "cyrillic", "--encoding=cp1252", source="cyrillic.csv").status == 0


@pytest.mark.parametrize(
    ("prompt", "refused"),
    [("Late?", False), ('[{"role": "user", "content": "Late?"}]', True)],
)
def test_an_earlier_chat_job_is_refused_only_if_its_prompts_change(
    prompt, refused, score, tmp_path
):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (CASES / "chat_templates/plain.jinja").read_text()
    model = save_model(tmp_path / "model", tiny_module(), tokenizer)
    (source := tmp_path / "in.json").write_text(
        json.dumps([{"prompt": prompt, "candidates": ["a"]}] * 2)
    )
    score(source, "--chat", "--rows-per-part=1", model=model)
    output = OutputFolder(parse_location(str(tmp_path / "out")))
    manifest = output.read_manifest()
    earlier = replace(manifest, format_version=1, began=None)
    output.write_part(earlier, 0, output.read_part(manifest, 0))
    output.write("_manifest.json", earlier.to_json())
    run = score(source, "--chat", model=model)
    assert ("elsewhere in the chat template" in run.err, run.status) == (refused, 2 * refused)


def test_an_earlier_job_that_lost_an_opening_token_is_refused(resume, tmp_path, monkeypatch):
    build = Tokenizer.__init__
    monkeypatch.setattr(
        Tokenizer, "__init__", lambda t, hf: build(t, hf) or setattr(t, "opening", [1, 2])
    )
    assert "left out one of the tokenizer's opening tokens" in resume(tmp_path / "float32").err
