"""GPU pools, rehearsed on two nodes with a logical GPU each. All runs but the GPU's kernels."""

import contextlib
import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pyarrow.parquet as pq
import pytest
import torch
import yaml

from tests.batch.jobs import assert_complete, log_probs, save_rows, written
from tests.cluster.nodes import readmes_submission, two_nodes
from tests.processes import PREFIXSCORE, eventually, family, free_port, kill, started
from tests.support import ROOT, near

pytestmark = pytest.mark.xdist_group("ray")

ROWS = 1000
ROW = {"prompt": "The parcel is", "candidates": [" late", " a refund"]}

USED_GPUS = """
import ray
ray.init(logging_level="critical")
print(ray.cluster_resources()["GPU"] - ray.available_resources().get("GPU", 0))
"""
DEADLY_JOB = """
import os, signal, sys
from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import run_batch
from prefixscore._model import ModelOptions
from prefixscore.tasks import ScoreTask

class Deadly(ScoreTask):
    def load(self, model):
        pass  # the first batch loads it, so an actor that dies at once starts sooner

    def _candidates_of(self, row):
        if row["id"] == 7:
            with open(deaths, "a") as file:
                file.write("x")
            os.kill(os.getpid(), signal.SIGKILL)
        return super()._candidates_of(row)

rows, out, model, deaths = sys.argv[1:]
job = JobOptions(actors=1, gpus_per_actor=1, rows_per_part=5)
run_batch(rows, out, ModelOptions(model, device="cpu"), Deadly(gold_column="id"), job)
"""


@pytest.fixture(scope="module")
def cluster():
    with two_nodes(gpus=1) as cluster:
        yield cluster


@pytest.fixture
def rows(tmp_path):
    return save_rows(tmp_path / "rows.parquet", ROWS)


@pytest.fixture
def assert_as_without_ray(cli, rows, tiny_model, tmp_path):
    def check(output):
        alone = tmp_path / "alone"
        flags = ["--model", tiny_model, "--device", "cpu", "--rows-per-part", 10, "--no-ray"]
        assert cli("score", rows, alone, *flags).status == 0
        assert {file.name for file in output.iterdir()} == {file.name for file in alone.iterdir()}
        manifests = (json.loads((one / "_manifest.json").read_text()) for one in (output, alone))
        on_ray, in_process = (one | {"began": None, "checksum": None} for one in manifests)
        assert on_ray == in_process
        ours, theirs = pq.read_table(output), pq.read_table(alone)
        assert ours.drop_columns("scores") == theirs.drop_columns("scores")
        assert log_probs(ours) == near(log_probs(theirs))

    return check


def titled(node, title):
    found = []
    for process in family(node):
        with contextlib.suppress(psutil.Error):
            if title in " ".join(process.cmdline())[:80]:
                found.append(process)
    return found


def used_gpus(cluster):
    return float(subprocess.check_output([sys.executable, "-c", USED_GPUS], env=cluster.joining))


def test_a_job_on_half_gpus_is_killed_and_resumes_on_a_whole_one(
    cluster, rows, tiny_model, tmp_path, assert_as_without_ray
):
    out = tmp_path / "out"
    command = [*PREFIXSCORE, "score", rows, out, "--model", tiny_model, "--device", "cpu"]
    halves = ["--gpus-per-actor", 0.5, "--rows-per-part", 10]
    with started([*command, *halves], env=cluster.joining) as job:
        eventually(lambda: len(written(out)) >= 10, job)
        actors = [titled(node, "ScorerActor") for node in (cluster.head, cluster.worker)]
        kill([psutil.Process(job.pid), *actors[0], *actors[1]])
    assert list(map(len, actors)) == [2, 2]
    eventually(lambda: used_gpus(cluster) == 0)
    finished = written(out)
    assert len(finished) < ROWS // 10

    with started([*command, "--gpus-per-actor", 1, "--actors", 1], env=cluster.joining) as job:
        log, _ = job.communicate(timeout=300)
    assert job.returncode == 0 and f"{10 * len(finished):,} of these in an earlier run" in log
    assert finished.items() < written(out).items()
    assert_as_without_ray(out)


def test_of_two_parts_in_one_actor_the_deadly_one_is_named(
    cluster, tiny_model, tmp_path, score, scorer
):
    rows, out = save_rows(tmp_path / "rows.parquet", 10), tmp_path / "out"
    command = [sys.executable, "-c", DEADLY_JOB, rows, out, tiny_model, tmp_path / "deaths"]
    with started(command, env=cluster.joining) as job:
        log, _ = job.communicate(timeout=300)
    assert f"rows 5 to 9 of {rows} killed their actor 3 times" in log
    assert (tmp_path / "deaths").read_text() == "xxx"
    assert not (out / "_SUCCESS").exists()

    assert score(rows, "--gold-column", "id").status == 0
    assert_complete(out, scorer, 10)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no CUDA")
@pytest.mark.parametrize("name", ["score", "serve"])
def test_a_gpu_without_cuda_gets_one_plain_message(cluster, rows, tiny_model, tmp_path, cli, name):
    arguments = [rows, tmp_path / "out"] if name == "score" else ["--port=0"]
    command = [name, *arguments, "--model", tiny_model]
    with started([*PREFIXSCORE, *command], env=cluster.joining) as job:
        log, _ = job.communicate(timeout=300)
    *progress, message = log.splitlines()
    assert job.returncode == 2 and len(progress) == 1, log
    assert "finds no CUDA device" in message and "--device cpu" in message
    if name == "score":  # the advice works, and the failed job's bfloat16 is not inherited
        assert cli(*command, "--device", "cpu", "--no-ray").status == 0
        assert '"dtype": "float32"' in (tmp_path / "out" / "_manifest.json").read_text()


def assert_serves(url, scorer):
    with httpx.Client(base_url=url, timeout=120) as client:
        eventually(lambda: client.get("/health").status_code == 200)
        [model] = client.get("/api/info").json()["models"]
        assert (model["device"], model["kernel"], model["warnings"]) == ("cpu", "tiled", [])
        for _ in range(4):
            found = client.post("/api/score", json=ROW).json()["candidates"]
            assert [c["log_prob"] for c in found] == near([s.log_prob for s in scorer.score(**ROW)])


def test_serve_rehearses_on_a_share_of_a_gpu(cluster, tiny_model, scorer):
    port = free_port()
    command = [*PREFIXSCORE, "serve", "--model", tiny_model, "--port", port]
    with started([*command, "--device=cpu", "--gpus-per-actor=0.5"], env=cluster.joining) as server:
        eventually(lambda: httpx.get(f"http://127.0.0.1:{port}/health").is_success, server)
        assert_serves(f"http://127.0.0.1:{port}", scorer)
        assert used_gpus(cluster) == 0.5
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == 0


def test_the_serve_config_runs_a_gpu_replica_on_each_node(cluster, tiny_model, scorer, tmp_path):
    config = yaml.safe_load((ROOT / "serve" / "config.yaml").read_text())
    [application] = config["applications"]
    application["args"] |= {"model": [tiny_model], "device": "cpu"}
    application["deployments"][0]["autoscaling_config"]["min_replicas"] = 2
    config["http_options"]["port"] = port = free_port()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    serve = [Path(sys.executable).with_name("serve")]
    address = ["--address", f"http://127.0.0.1:{cluster.dashboard}"]
    options = {"env": cluster.environment, "check": True, "timeout": 120}
    subprocess.run([*serve, "deploy", tmp_path / "config.yaml", *address], **options)
    try:
        assert_serves(f"http://127.0.0.1:{port}", scorer)
        assert used_gpus(cluster) == 2
        assert all(titled(node, "ServeReplica") for node in (cluster.head, cluster.worker))
    finally:
        subprocess.run([*serve, "shutdown", "--yes", *address], **options)


def test_the_readmes_job_survives_a_killed_actor_and_a_lost_node(
    cluster, rows, tiny_model, tmp_path, assert_as_without_ray
):
    """It comes last, since it leaves the cluster with one node."""
    out = tmp_path / "out"
    command = readmes_submission(cluster, rows, out, tiny_model)
    command += ["--device", "cpu", "--gpus-per-actor", 1, "--rows-per-part", 10]
    with started(command, env=cluster.environment, cwd=ROOT) as job:
        eventually(lambda: len(written(out)) >= 10, job)
        [actor], [_] = (titled(node, "ScorerActor") for node in (cluster.head, cluster.worker))
        assert not titled(cluster.worker, "Referee")  # it could not move to another node
        kill([actor, *family(cluster.worker)])
        assert len(written(out)) < ROWS // 10
        log, _ = job.communicate(timeout=300)
    assert job.returncode == 0, log
    assert re.search(rf"^{ROWS:,} of {ROWS:,} rows, [\d,.]+ rows/s", log, re.M)
    assert f"{ROWS:,} done, 0 failed" in log and re.search("^Kernel +tiled$", log, re.M)
    assert_as_without_ray(out)
