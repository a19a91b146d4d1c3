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
CONFINED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}


needs_compose = pytest.mark.skipif(not shutil.which("docker-compose"), reason="docker-compose is not installed")


def compose_config(secrets):
    command = ["docker-compose", "--file", DEPLOY / "compose.yaml", "config", "--format=json"]
    env = {"PATH": os.environ["PATH"]} | dict.fromkeys(secrets, "a-secret")
    return subprocess.run(command, env=env, capture_output=True)


@pytest.fixture(scope="module")
def services():
    return json.loads(compose_config(SECRETS).stdout)["services"]


@needs_compose
def test_compose_needs_every_secret_and_publishes_on_loopback(services):
    assert services.keys() == {"s3", "head", "worker", "query"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", ())} == {"127.0.0.1"}
    assert "a-secret" not in str([service.get("command") for service in services.values()])
    for name in SECRETS:
        assert compose_config(set(SECRETS) - {name}).returncode, name


@needs_compose
def test_compose_builds_and_confines_every_container(services):
    for service in services.values():
        assert Path(service["build"]["context"], service["build"]["dockerfile"]).is_file()
        assert service["user"] == "1000"
        assert service["cap_drop"] == ["ALL"]
        assert service["security_opt"] == ["no-new-privileges:true"]


def spec_of(name):
    return yaml.safe_load((DEPLOY / f"kuberay/{name}.yaml").read_text())["spec"]


@pytest.fixture(params=["raycluster", "rayjob"])
def cluster(request):
    spec = spec_of(request.param)
    return spec.get("rayClusterSpec", spec)


def assert_valid_and_confined(template):
    pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **template}
    kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    assert pod["spec"]["securityContext"]["runAsNonRoot"]
    for container in pod["spec"]["containers"]:
        assert container["securityContext"] == CONFINED


def test_kuberay_pods_are_valid_and_need_a_token(cluster):
    assert cluster["authOptions"]["mode"] == "token"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert cluster["rayVersion"] == metadata.version("ray")
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        assert_valid_and_confined(group["template"])


def test_the_autoscaler_has_a_version_and_is_confined(cluster):
    assert cluster["autoscalerOptions"]["version"] == "v2"
    assert cluster["autoscalerOptions"]["securityContext"] == CONFINED


def test_workers_lack_the_heads_rights(cluster):
    head = cluster["headGroupSpec"]["template"]["spec"]
    for worker in (group["template"]["spec"] for group in cluster["workerGroupSpecs"]):
        assert worker["serviceAccountName"] != head["serviceAccountName"]
        assert worker["automountServiceAccountToken"] is False


def test_the_submitter_is_confined():
    template = spec_of("rayjob")["submitterPodTemplate"]
    assert_valid_and_confined(template)
    assert template["spec"]["restartPolicy"] == "Never"  # a Job refuses the default


def test_the_image_copies_only_what_exists_and_ends_as_a_user():
    text, allowed = (DEPLOY / "Dockerfile").read_text(), (DEPLOY.parent / ".dockerignore").read_text().split()
    for source in (name for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in line.split()):
        assert (DEPLOY.parent / source).exists()
        assert f"!{source}" in allowed
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]
