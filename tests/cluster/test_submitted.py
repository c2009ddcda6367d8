"""A cluster started with `ray start`, and the files that describe one in the cloud."""

import re

import pytest
import yaml

from tests.batch.jobs import assert_complete, save_rows, written
from tests.cluster.nodes import readmes_submission, two_nodes
from tests.processes import eventually, family, kill, started
from tests.support import ROOT

ROWS = 3000


@pytest.fixture
def cluster():
    with two_nodes() as cluster:
        yield cluster


@pytest.mark.xdist_group("ray")
def test_the_readmes_job_survives_the_loss_of_a_node(cluster, tiny_model, tmp_path, scorer):
    rows, out = save_rows(tmp_path / "rows.parquet", ROWS), tmp_path / "out"
    command = [*readmes_submission(cluster, rows, out, tiny_model), "--rows-per-part", 10]

    with started(command, env=cluster.environment, cwd=ROOT) as job:
        eventually(lambda: len(written(out)) >= 10, job)
        node = family(cluster.worker)
        titles = [" ".join(process.cmdline())[:80] for process in node]
        assert any("ScorerActor" in title for title in titles)
        assert not any("_Attempts" in title for title in titles)  # it cannot be replaced
        kill(node)
        assert len(written(out)) < ROWS // 10
        log, _ = job.communicate(timeout=300)
    assert job.returncode == 0, log
    assert re.search(r"^3,000 of 3,000 rows, [\d,.]+ rows/s", log, re.M)
    assert_complete(out, scorer, ROWS)


def test_cluster_yaml_is_valid_pinned_and_closed():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / "cluster.yaml").read_text()))
    validate_config(config)
    commands = " ".join(" ".join(config[key]) for key in config if key.endswith("_commands"))
    assert "--dashboard-host=127.0.0.1" in commands
    assert "0.0.0.0" not in commands and "latest" not in commands + config["docker"]["image"]
    [install] = config["setup_commands"]
    assert all("==" in package for package in install.split()[2:])
    head, worker = config["available_node_types"].values()
    assert "GPU" not in head["resources"] and worker["min_workers"] < worker["max_workers"]
    assert install.split()[3] in (ROOT / "constraints.txt").read_text().split()  # torch
    for node in (head, worker):  # Ray's own default has no driver for CUDA 13
        assert "nvidia-driver-gpu-ubuntu-24.04" in node["node_config"]["ImageId"]
