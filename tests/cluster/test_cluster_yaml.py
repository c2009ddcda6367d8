"""The file that describes a cluster in the cloud."""

import yaml

from tests.support import ROOT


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
