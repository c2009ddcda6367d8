"""A job on a cluster that starts with no worker, and whose nodes have credentials of their own."""

import os
import sys
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

import prefixscore
from prefixscore._inputs.locations import parse_location
from tests.batch.jobs import save_rows, some_rows, written
from tests.buckets import KEYS, s3_server
from tests.cluster.autoscaled import autoscaled
from tests.cluster.tasks import CopyIds
from tests.hub import Hub
from tests.processes import eventually, kill

pytestmark = [pytest.mark.own_ray, pytest.mark.skipif(sys.platform != "linux", reason="it forks")]

LIMIT, ROWS = 4, 100


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch, Hub(patch, tmp_path_factory.mktemp("hub")) as hub:
        patch.undo()  # it is for the cluster's processes
        yield hub


@pytest.fixture(scope="module")
def cluster(hub):
    with autoscaled(LIMIT, HF_ENDPOINT=f"http://127.0.0.1:{hub.server_port}") as cluster:
        yield cluster


def test_from_no_worker_a_job_reaches_the_limit_and_outlives_a_node(cluster, tiny_model, tmp_path):
    rows, out, log = save_rows(tmp_path / "rows.parquet", ROWS), tmp_path / "out", tmp_path / "log"
    (nodes := tmp_path / "nodes").mkdir()
    hurry = tmp_path / "hurry"

    class Slow(CopyIds):
        def visit(self, number):
            import ray

            (nodes / ray.get_runtime_context().get_node_id()).write_text(str(os.getpid()))
            for _ in range(50):
                time.sleep(0 if hurry.exists() else 0.1)

    def job():
        sys.modules["prefixscore._batch.progress"]._SECONDS_OF_SILENCE = 1
        print(prefixscore.run(rows, out, model=tiny_model, task=Slow(), rows_per_part=1))

    with cluster.job(job, log) as process:
        wanted = "waiting for 2 CPUs for an actor. The cluster has 1 node, with 0 CPUs (0 free); "
        eventually(
            lambda: wanted in log.read_text() and "a launch has failed" in log.read_text(), process
        )
        cluster.allow_launches()
        eventually(lambda: len(list(nodes.iterdir())) == LIMIT, process)
        cluster.raise_limit(LIMIT + 1)  # which Ray Data's doubling alone would never reach
        eventually(lambda: len(list(nodes.iterdir())) == LIMIT + 1, process)

        lost = min(nodes.iterdir())
        actor = psutil.Process(eventually(lambda: int(lost.read_text() or 0)))
        [raylet] = (p for p, line in cluster.commands().items() if f"--node_id={lost.name}" in line)
        kill([raylet, actor])
        assert len(written(out)) < ROWS
        hurry.touch()
        process.wait(240)
    assert f"{ROWS} done, 0 failed" in log.read_text()
    assert pq.read_table(out)["copy"].to_pylist() == list(range(ROWS))


def test_each_node_needs_its_own_credentials_and_no_log_gets_them(
    cluster, hub, tiny_model, tmp_path, monkeypatch
):
    cluster.allow_launches()
    hub.add("owner/gated", tiny_model)
    hub.token = "hf_the-token-of-the-model"

    def job():
        from huggingface_hub import constants

        constants.HF_HUB_CACHE = str(tmp_path / "the head's cache")
        try:
            print(prefixscore.run("s3://data/in", "s3://data/out", model="owner/gated"))
        except prefixscore.UsageError as error:
            print(error)

    with s3_server("data") as s3:

        def said():
            log = cluster.home / f"job {time.time()}.log"
            with cluster.job(job, log, HF_TOKEN=hub.token, **s3.environment) as process:
                process.wait(240)
            return log.read_text().splitlines()

        for name, value in s3.environment.items():
            monkeypatch.setenv(name, value)
        store = parse_location("s3://data/out/_manifest.json")
        pq.write_table(some_rows(3), "data/in/rows.parquet", filesystem=store.fs)

        message = said()[-1]
        assert message.startswith("on the node 127.0.0.1: cannot read s3://data/in/rows.parquet: ")
        assert "access is denied" in message and "Each node needs its own" in message
        (cluster.home / ".aws").mkdir()
        lines = "".join(f"{name.lower()} = {value}\n" for name, value in KEYS.items())
        (cluster.home / ".aws" / "credentials").write_text(f"[default]\n{lines}")

        message = said()[-1]
        assert message.startswith("on the node 127.0.0.1: the model 'owner/gated' is gated")
        assert "HF_TOKEN_PATH" in message and "Each node needs its own" in message
        Path(cluster.home, "hub").mkdir(exist_ok=True)
        Path(cluster.home, "hub", "token").write_text(hub.token)

        assert "3 done, 0 failed" in "".join(said())
        with store.open() as manifest:
            texts = [manifest.read()]
    logs = [*cluster.home.glob("*.log"), *cluster.home.glob("ray/session_2*/**/*")]
    texts += [file.read_bytes() for file in logs if file.is_file()]
    assert len(texts) > 50
    for secret in (hub.token, KEYS["AWS_SECRET_ACCESS_KEY"]):
        assert not any(secret.encode() in text for text in texts)
