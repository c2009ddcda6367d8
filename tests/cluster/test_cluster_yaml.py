"""The recipe for AWS, as far as moto can follow it."""

import json
import re
import shlex
import tomllib
from pathlib import Path
from types import SimpleNamespace

import boto3
import pytest
import yaml
from packaging.requirements import Requirement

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


def test_the_nodes_install_every_dependency():
    [install] = yaml.safe_load((ROOT / "cluster.yaml").read_text())["setup_commands"]
    pins = {Requirement(pin).name: pin.partition("==")[2] for pin in shlex.split(install)[2:]}
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for requirement in map(Requirement, [*needed, "boto3"]):  # boto3 is for the autoscaler
        assert requirement.name in pins, f"add {requirement.name} to cluster.yaml"
        assert pins[requirement.name] in requirement.specifier


@pytest.fixture
def account(monkeypatch, tmp_path):
    """A mock account with the docs' stack, and the config that `ray up` makes of cluster.yaml."""
    from moto import mock_aws
    from moto.ec2.models.instance_types import InstanceTypeBackend
    from ray.autoscaler._private.aws import utils
    from ray.autoscaler._private.commands import _bootstrap_config

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-west-2")
    (token := tmp_path / ".cache/huggingface/token").parent.mkdir(parents=True)
    token.write_text("hf_sesame")
    docs = (ROOT / "docs/clusters.md").read_text().replace("\\\n", " ")
    [deploy] = map(shlex.split, re.findall(r"^aws cloudformation deploy (.*)", docs, re.M))
    flags = dict(zip(deploy[::2], deploy[1::2], strict=True))
    text = (ROOT / "cluster.yaml").read_text().replace("# ~/hf_token", "~/hf_token")
    # Ray asks for every instance type, and moto takes seconds to write out a thousand.
    named = [kind for kind in InstanceTypeBackend.instance_types if kind["InstanceType"] in text]
    monkeypatch.setattr(InstanceTypeBackend, "instance_types", named)
    with mock_aws():
        key, value = flags["--parameter-overrides"].split("=")
        boto3.client("cloudformation").create_stack(
            StackName=flags["--stack-name"],
            TemplateBody=(ROOT / flags["--template-file"]).read_text(),
            Parameters=[{"ParameterKey": key, "ParameterValue": value}],
            Capabilities=[flags["--capabilities"]],
        )
        config = _bootstrap_config(yaml.safe_load(text), no_config_cache=True)
        yield SimpleNamespace(config=config, bucket=f"arn:aws:s3:::{value}")
    utils.resource_cache.cache_clear()
    utils.client_cache.cache_clear()


def role_of(node_type):
    profile = node_type["node_config"]["IamInstanceProfile"]["Name"]
    [role] = boto3.resource("iam").InstanceProfile(profile).roles
    return role


def may(role, action, resource):
    from moto.iam.access_control import IAMPolicy, PermissionResult

    documents = [policy.default_version.document for policy in role.attached_policies.all()]
    verdicts = (IAMPolicy(json.dumps(d)).is_action_permitted(action, resource) for d in documents)
    return PermissionResult.PERMITTED in verdicts


def test_ray_up_configures_it_and_each_node_may_do_its_work_and_no_more(account, monkeypatch):
    from botocore.client import BaseClient
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    from prefixscore._cluster.growth import node_to_expect

    config = account.config
    types = config["available_node_types"]
    head, worker = role_of(types["head"]), role_of(types["gpu_worker"])
    assert len(boto3.client("iam").list_roles()["Roles"]) == 2  # Ray made none of its own
    assert "/home/ray/hf_token" in " ".join(config["docker"]["run_options"])
    assert list(config["file_mounts"]) == ["~/hf_token"] and "sesame" not in json.dumps(config)
    Path("~/ray_bootstrap_config.yaml").expanduser().write_text(json.dumps(config))
    assert [(node["CPU"], node["GPU"]) for node in node_to_expect()] == [(8, 1)]

    # The autoscaler's whole dealings with a worker. moto does not look up an image by its name.
    calls, call = set(), BaseClient._make_api_call
    with monkeypatch.context() as patch:
        patch.setattr(BaseClient, "_make_api_call", lambda *a: calls.add(a[1]) or call(*a))
        provider = AWSNodeProvider(config["provider"], config["cluster_name"])
        [image, *_] = provider.ec2.images.all()
        settings = types["gpu_worker"]["node_config"] | {"ImageId": image.id}
        [node] = provider.create_node(settings, {"ray-node-type": "worker"}, 1)
        assert provider.non_terminated_nodes({}) == [node] and provider.internal_ip(node)
        profile = provider.ec2.Instance(node).iam_instance_profile
        provider.set_node_tags(node, {"ray-node-status": "up-to-date"})
        provider.terminate_nodes([node])
    assert profile["Arn"].endswith("/prefixscore-worker")
    assert {"RunInstances", "CreateTags", "TerminateInstances"} < calls
    assert all(may(head, f"ec2:{action}", "*") for action in calls)
    assert may(head, "iam:PassRole", worker.arn) and not may(head, "iam:PassRole", head.arn)
    name = types["gpu_worker"]["node_config"]["ImageId"].removeprefix("resolve:ssm:")
    assert may(head, "ssm:GetParameters", f"arn:aws:ssm:us-west-2::parameter{name}")

    for role in (head, worker):
        assert may(role, "s3:ListBucket", account.bucket)
        for action in ("s3:GetObject", "s3:PutObject", "s3:DeleteObject"):
            assert may(role, action, f"{account.bucket}/scores/part-00000.parquet")
            assert not may(role, action, "arn:aws:s3:::another/rows.parquet")
    assert not may(worker, "ec2:RunInstances", "*")
