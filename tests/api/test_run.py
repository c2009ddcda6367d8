import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
import torch

import prefixscore
from prefixscore import RunError, UsageError
from prefixscore.tasks import InstructionSamplesTask, ScoreTask
from tests.batch.jobs import log_probs, save_rows, written
from tests.support import CASES, ROOT

QUESTIONS = ROOT / "examples" / "questions.jsonl"

THREADS = """
import subprocess, sys, threading
from concurrent.futures import ThreadPoolExecutor
import psutil, ray
import prefixscore
from prefixscore._batch.job import Workload
from prefixscore._cluster import startup
from tests.cluster.tasks import CopyIds
from tests.processes import commands

rows, out, model = sys.argv[1:]
children, together = [], threading.Barrier(2)

class Watching(CopyIds):
    def tally(self, table):
        from ray._private.authentication.authentication_utils import is_token_auth_enabled

        place = f"{ray.util.get_node_ip_address()} at nice {psutil.Process().nice()}"
        return {f"{place}, token {is_token_auth_enabled()}": 1}

    def metrics(self, totals):
        return dict(totals)

def start_a_child(*_, **__):
    assert ray.is_initialized()
    children.append(subprocess.Popen(["cat"], stdin=subprocess.PIPE))
    return 6

def job(name):
    together.wait()
    return prefixscore.run(rows, out + name, model=model, task=Watching())

Workload.rows_per_part = start_a_child
startup._WORKERS_IMPORT = [name for name in startup._WORKERS_IMPORT if name.startswith("ray")]
with ThreadPoolExecutor(2) as pool:
    for summary in pool.map(job, "ab"):
        print(*summary.metrics)
assert not ray.is_initialized()
psutil.wait_procs(psutil.Process().children(), timeout=0.5)
running = {process.pid for process in commands(psutil.Process().children(True))}
assert len(children) == 2 and running == {child.pid for child in children}, running
"""
TYPED = """
from pathlib import Path
from typing import Any

import prefixscore
from prefixscore import RowError, RunError, Scorer, Summary
from prefixscore.tasks import LossTask, ScoreTask
from torch.nn import Module

class Frame: ...

def main(loaded: Module, tokenizer: object, frame: Frame) -> float:
    scorer = Scorer("name", device="cpu", dtype="float32", max_batch_tokens=8)
    scores = scorer.score("a", [" b"], token_logprobs=True, top_k=1)
    answers: list[dict[str, Any]] = scorer.decide("a", [{"question": "b", "type": "boolean"}])
    same: Frame = scorer(frame, task=LossTask())
    columns: dict[str, Any] = scorer({"prompt": ["a"]})
    rows: list[dict[str, Any]] = Scorer(loaded, tokenizer=tokenizer)([{"prompt": "a"}])
    tokens: int = scorer.stats.path_tokens + scorer.stats.computed_tokens + scores.best
    try:
        summary: Summary = prefixscore.run(Path("a"), "b", model="c", task=ScoreTask(), no_ray=True)
    except (RowError, RunError):
        return scores[0].log_prob or 0
    return summary.rows - summary.failed + summary.metrics["accuracy"]
"""


def test_a_job_gives_its_summary_and_stores_it(tiny_model, tmp_path, capsys, cli):
    out = tmp_path / "out"
    options = {"model": tiny_model, "no_ray": True, "rows_per_part": 4}
    summary = prefixscore.run(QUESTIONS, out, task=ScoreTask(gold_column="gold"), **options)
    table, printed = pq.read_table(out).to_pandas(), capsys.readouterr()
    assert (summary.rows, summary.failed, printed.out) == (6, 0, "") and "6 of 6" in printed.err
    assert summary.metrics["accuracy"] == (table["best"] == table["gold"]).mean()
    stored = (out / "_summary.json").read_text()
    assert (
        json.loads(stored).items() >= {"rows": 6, "failed": 0, "metrics": summary.metrics}.items()
    )

    parts = written(out)
    assert prefixscore.run(QUESTIONS, out, gold_column="gold", **options) == summary
    assert prefixscore.run(QUESTIONS, out, **options).metrics == {}
    assert (written(out), (out / "_summary.json").read_text()) == (parts, stored)
    again = cli("score", QUESTIONS, out, "--model", tiny_model, "--gold-column=gold")
    assert again.out.splitlines()[1] == str(summary).splitlines()[1]
    prefixscore.run(QUESTIONS, out, gold_column="gold", gold_format="one-based", **options)
    assert json.loads((out / "_summary.json").read_text())["metrics"]["judged"] == 4


def test_files_and_the_other_commands_flags_are_keywords(tiny_model, tmp_path):
    (labels := tmp_path / "labels.txt").write_text("yes\nno\n")
    options = {"model": tiny_model, "no_ray": True, "overwrite": True, "limit": 2}
    prefixscore.run(QUESTIONS, tmp_path / "out", candidates_file=labels, **options)
    assert set(pq.read_table(tmp_path / "out")["best_candidate"].to_pylist()) <= {"yes", "no"}
    (own := tmp_path / "template.txt").write_text("2 \\times {prompt}")
    prefixscore.run(QUESTIONS, tmp_path / "out", template_file=own, **options)
    assert json.dumps(own.read_text()) in (tmp_path / "out/_manifest.json").read_text()
    with pytest.raises(UsageError, match="either template or template_file"):
        prefixscore.run(QUESTIONS, tmp_path / "out", template_file=own, template="a", **options)
    template, out = CASES / "chat_templates/plain.jinja", tmp_path / "out"
    prefixscore.run(QUESTIONS, out, chat=True, chat_template=template, **options)
    stored = json.loads((out / "_manifest.json").read_text())["settings"]["chat_template"]
    assert stored == template.read_text()
    with pytest.raises(prefixscore.UsageError, match="give its text, not its name"):
        prefixscore.run(QUESTIONS, out, chat=True, chat_template=str(template), **options)
    task = InstructionSamplesTask(instruction_column="prompt", response_column="gold")
    assert prefixscore.run(QUESTIONS, tmp_path / "out", task=task, **options).rows == 2


def test_it_raises_where_the_command_exits(tiny_model, tmp_path):
    (rows := tmp_path / "in.jsonl").write_text('{"prompt": null, "candidates": ["a"]}\n')
    for error, message, flags in (
        (UsageError, "no column 'text'", {"prompt_column": "text"}),
        (UsageError, "--actors must be at least 1", {"actors": 0}),
        (TypeError, "unexpected keyword argument 'noray'", {"noray": True}),
        (RunError, "every row failed, most often with: null prompt", {}),
    ):
        with pytest.raises(error, match=message):
            prefixscore.run(rows, tmp_path / "out", model=tiny_model, no_ray=True, **flags)


@pytest.mark.own_ray
def test_two_threads_each_get_a_quiet_guarded_cluster_that_ends_only_its_own_processes(
    tiny_model, tmp_path
):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    environment |= {"HOME": tmp_path, "RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": ""}
    rows = save_rows(tmp_path / "rows.parquet", 6)
    command = [sys.executable, "-c", THREADS, rows, tmp_path / "out", tiny_model]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.stdout == f"127.0.0.1 at nice {os.nice(0)}, token True\n" * 2, run.stderr
    assert run.returncode == 0, run.stderr
    assert not (tmp_path / ".ray" / "auth_token").exists()


def test_threads_with_unlike_dtypes_get_what_each_gets_alone(tiny_model, tmp_path):
    def job(dtype, name="together"):
        out = tmp_path / name / dtype
        prefixscore.run(QUESTIONS, out, model=tiny_model, no_ray=True, dtype=dtype)
        return log_probs(pq.read_table(out))

    dtypes = "bfloat16", "float32", "float16"
    with ThreadPoolExecutor(len(dtypes)) as pool:
        together = list(pool.map(job, dtypes))
    assert torch.get_default_dtype() == torch.float32
    assert together == [job(dtype, "alone") for dtype in dtypes]


def test_a_users_script_passes_mypy_strict(tmp_path):
    (script := tmp_path / "script.py").write_text(TYPED)
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", script]
    command += ["--cache-dir", ROOT / ".mypy_cache" / "users-script"]
    # Reading torch's own types would take most of a minute.
    config = (ROOT / "pyproject.toml").read_text().replace('"triton.*"', '"triton.*", "torch.*"')
    (tmp_path / "pyproject.toml").write_text(config)
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
