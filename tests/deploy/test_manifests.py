"""What can be checked without a Docker engine or a Kubernetes cluster."""

import json
import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "RAY_AUTH_TOKEN", "FLOBJECT_TOKEN")


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")
def test_compose_needs_every_secret_and_publishes_on_loopback():
    def config(names):
        command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
        env = {"PATH": os.environ["PATH"]} | dict.fromkeys(names, "a-secret")
        return subprocess.run(command, env=env, capture_output=True)

    services = json.loads(config(SECRETS).stdout)["services"]
    assert services.keys() == {"s3", "head", "worker", "query"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "a-secret" not in str([service.get("command") for service in services.values()])
    assert [bool(config(set(SECRETS) - {name}).returncode) for name in SECRETS] == [True] * 4


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_kuberay_pods_are_valid_and_need_a_token(name):
    spec = yaml.safe_load((DEPLOY / f"kuberay/{name}.yaml").read_text())["spec"]
    spec = spec.get("rayClusterSpec", spec)
    assert (spec["authOptions"]["mode"], spec["headGroupSpec"]["serviceType"]) == ("token", "ClusterIP")
    assert spec["rayVersion"] == metadata.version("ray")
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_the_image_copies_only_what_exists_and_ends_as_a_user():
    text, allowed = (DEPLOY / "Dockerfile").read_text(), (DEPLOY.parent / ".dockerignore").read_text().split()
    for source in (name for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in line.split()):
        assert ((DEPLOY.parent / source).exists(), f"!{source}" in allowed) == (True, True)
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]
