"""GPU pools, rehearsed on two nodes with a logical GPU each. All runs but the GPU's kernels."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pyarrow.parquet as pq
import pytest
import yaml

from tests.batch.jobs import log_probs, save_rows, written
from tests.cluster.nodes import readmes_submission, two_nodes
from tests.processes import eventually, family, free_port, kill, started, titled
from tests.support import ROOT, near

pytestmark = pytest.mark.own_ray

ROWS = 400
ROW = {"prompt": "The parcel is", "candidates": [" late", " a refund"]}


@pytest.fixture(scope="module")
def cluster():
    with two_nodes() as cluster:
        yield cluster


def ask(cluster, method, path):
    url, token = f"http://127.0.0.1:{cluster.dashboard}/api/{path}", f"Bearer {cluster.token}"
    return httpx.request(method, url, headers={"Authorization": token}, timeout=120)


def runs_every_replica(cluster):
    applications = ask(cluster, "GET", "serve/applications/").json()["applications"]
    return applications["prefixscore"]["status"] == "RUNNING"


def used_gpus(cluster):
    actors = ask(cluster, "GET", "v0/actors?detail=true").json()["data"]["result"]["result"]
    alive = [actor for actor in actors if actor["state"] == "ALIVE"]
    return sum(actor["required_resources"].get("GPU", 0) for actor in alive)


def assert_serves(url, scorer):
    with httpx.Client(base_url=url, timeout=120) as client:
        eventually(lambda: client.get("/health").status_code == 200)
        [model] = client.get("/api/info").json()["models"]
        assert (model["device"], model["kernel"], model["warnings"]) == ("cpu", "tiled", [])
        for _ in range(4):
            found = client.post("/api/score", json=ROW).json()["candidates"]
            assert [c["log_prob"] for c in found] == near([s.log_prob for s in scorer.score(**ROW)])


def test_the_serve_config_runs_a_gpu_replica_on_each_node(cluster, tiny_model, scorer, tmp_path):
    config = yaml.safe_load((ROOT / "serve" / "config.yaml").read_text())
    [application] = config["applications"]
    application["args"] |= {"model": [tiny_model], "device": "cpu"}
    application["deployments"][0]["autoscaling_config"]["min_replicas"] = 2
    config["http_options"]["port"] = port = free_port()
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))

    command = [Path(sys.executable).with_name("serve"), "deploy", tmp_path / "config.yaml"]
    command += ["--address", f"http://127.0.0.1:{cluster.dashboard}"]
    subprocess.run(command, env=cluster.environment, check=True, timeout=120)
    try:
        eventually(lambda: runs_every_replica(cluster), pause=0.5)
        assert_serves(f"http://127.0.0.1:{port}", scorer)
        assert used_gpus(cluster) == 2
        assert all(titled(node, "ServeReplica") for node in (cluster.head, cluster.worker))
    finally:
        ask(cluster, "DELETE", "serve/applications/").raise_for_status()


def test_the_readmes_job_survives_a_lost_node(cluster, tiny_model, tmp_path, score):
    """It comes last, since it leaves the cluster with one node."""
    rows, out = save_rows(tmp_path / "rows.parquet", ROWS), tmp_path / "out"
    flags = ["--device", "cpu", "--rows-per-part", 10]
    command = [*readmes_submission(cluster, rows, out, tiny_model), *flags, "--gpus-per-actor", 1]

    with started(command, env=cluster.environment, cwd=ROOT) as job:
        [survivor] = eventually(lambda: titled(cluster.head, "ScorerActor"), job)
        survivor.suspend()  # or it might do all the parts before the other has started
        eventually(lambda: len(written(out)) >= 6, job)
        assert len(titled(cluster.worker, "ScorerActor")) == 1
        assert not titled(cluster.worker, "Referee")  # it could not move to another node
        kill(family(cluster.worker))
        survivor.resume()
        assert len(written(out)) < ROWS // 10
        log, _ = job.communicate(timeout=300)
    assert job.returncode == 0, log
    assert re.search(rf"^{ROWS:,} of {ROWS:,} rows, [\d,.]+ rows/s", log, re.M)
    assert f"{ROWS:,} done, 0 failed" in log and re.search("^Kernel +tiled$", log, re.M)

    assert score(rows, *flags, output=tmp_path / "alone").status == 0
    assert_same_job(out, tmp_path / "alone")


def assert_same_job(output, alone):
    assert {file.name for file in output.iterdir()} == {file.name for file in alone.iterdir()}
    manifests = (json.loads((one / "_manifest.json").read_text()) for one in (output, alone))
    on_ray, in_process = (one | {"began": None, "checksum": None} for one in manifests)
    assert on_ray == in_process
    ours, theirs = pq.read_table(output), pq.read_table(alone)
    assert ours.drop_columns("scores") == theirs.drop_columns("scores")
    assert log_probs(ours) == near(log_probs(theirs))
