"""What each release stored. A case is named after its format and rules, and is never made again."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from prefixscore import Scorer
from prefixscore._batch.store import manifest
from tests.batch.jobs import log_probs, written
from tests.support import CASES, near

FORMATS = range(1, manifest.FORMAT_VERSION + 1)
TODAY = f"{manifest.FORMAT_VERSION}_rules_{manifest.RULES}"


@pytest.fixture
def stored(tmp_path):
    return lambda version: shutil.copytree(CASES / f"output_v{version}", tmp_path / "out")


@pytest.fixture
def again(cli, tmp_path, monkeypatch):
    """Runs the command of a stored job, whose input has the same path on any machine."""
    shutil.copy(CASES / "output_rows.jsonl", tmp_path / "rows.jsonl")
    monkeypatch.chdir(tmp_path)

    def run(out, *flags):
        job = json.loads((out / "_manifest.json").read_text())
        flags += ("--group-prefixes",) * job["settings"].get("group_prefixes", False)
        if template := job["settings"]["template"]:
            flags += (f"--template={template}",)
        model = "--model", job["model"], "--revision", job["revision"], "--no-ray"
        return cli("score", "/proc/self/cwd/rows.jsonl", out, *flags, *model)

    return run


@pytest.mark.parametrize("version", FORMATS)
def test_a_finished_output_reports_unless_a_part_is_missing_or_a_copy(version, stored, cli):
    out = stored(version)
    assert json.loads((out / "_manifest.json").read_text())["format_version"] == version
    run = cli("report", out, "--gold-column=gold", "--gold-format=index")
    assert run.status == 0 and "5 of 6" in run.out, run.err
    shutil.copy(out / "part-00000.parquet", out / "part-00001.parquet")
    run = cli("report", out)
    assert run.status == 2 and "part-00001.parquet" in run.err


@pytest.mark.parametrize("version", [*FORMATS[1:], TODAY])
def test_the_command_of_a_finished_job_gives_its_summary(version, stored, again):
    out = stored(version)
    kept, run = written(out), again(out, "--gold-column=gold", "--gold-format=index")
    assert run.status == 0 and "5 of 6" in run.out and written(out) == kept, run.err
    assert ("another release scored these rows" in run.out) == (version != TODAY)
    assert "--top-logprobs was None and is now 2" in again(out, "--top-logprobs=2").err


@pytest.mark.parametrize(
    ("version", "lost"),
    [*((version, "_SUCCESS") for version in (*FORMATS, TODAY)), (3, "_summary.json")],
)
def test_an_unfinished_job_of_other_rules_is_refused_and_stays_readable(
    version, lost, stored, again, monkeypatch
):
    out = stored(version)
    if version == TODAY:
        monkeypatch.setattr(manifest, "RULES", manifest.RULES + 1)
    for name in (lost, "part-00001.parquet"):
        (out / name).unlink()
    kept, run = written(out), again(out)
    assert (run.status, run.err.count("\n")) == (2, 1) and "release with other rules" in run.err
    assert written(out) == kept and len(pq.read_table(out)) == 4


def test_a_job_of_todays_rules_resumes_to_the_results_that_it_had(stored, again):
    """If these differ, raise `RULES`, and store a job of the new rules."""
    out, finished = stored(TODAY), pq.read_table(CASES / f"output_v{TODAY}")
    for name in ("part-00001.parquet", "_SUCCESS", "_summary.json"):
        (out / name).unlink()
    run = again(out)
    assert run.status == 0 and "6 done, 0 failed (4 of these in an earlier run)" in run.out
    table = pq.read_table(out)
    assert table.drop_columns("scores") == finished.drop_columns("scores")
    assert table.schema == finished.schema and log_probs(table) == near(log_probs(finished))


@pytest.mark.parametrize("case", sorted(CASES.glob("head_v*")), ids=lambda case: case.name)
def test_a_fitted_head_gives_the_answers_that_it_gave(case):
    scorer = Scorer(CASES / "decision_tiny", head=case)
    example = json.loads((case / "example.json").read_text())
    answers = scorer.decide(example["state"], example["questions"])
    for answer, expected in zip(answers, example["answers"], strict=True):
        assert answer["distribution"] == near(expected["distribution"])
