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
from typer.main import get_command

from flobject_scale import metrics
from flobject_scale.cli import app
from tests.support.prometheus import needs_promtool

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


def resources_of(name):
    return {resource["kind"]: resource for resource in yaml.safe_load_all((DEPLOY / name).read_text())}


def parsed(words):
    name, *arguments = words
    return get_command(app).commands[name].make_context(name, arguments).params


def test_the_gpu_group_is_confined_and_asks_for_a_gpu():
    [patch] = yaml.safe_load((DEPLOY / "kuberay/gpu-group.yaml").read_text())
    [cpu_group] = spec_of("raycluster")["workerGroupSpecs"]
    assert patch["value"].keys() == cpu_group.keys()
    assert_valid_and_confined(patch["value"]["template"])
    pod = patch["value"]["template"]["spec"]
    assert pod["serviceAccountName"] == cpu_group["template"]["spec"]["serviceAccountName"]
    assert pod["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "1"


@pytest.mark.parametrize("name", ["nightly", "server"])
def test_plain_kubernetes_resources_are_valid(name):
    for resource in resources_of(f"kubernetes/{name}.yaml").values():
        kubernetes_validate.validate(resource, kubernetes_validate.utils.latest_version(), strict=True)


def test_the_nightly_job_submits_a_run_with_the_clusters_token():
    template = resources_of("kubernetes/nightly.yaml")["CronJob"]["spec"]["jobTemplate"]["spec"]["template"]
    assert_valid_and_confined({"spec": template["spec"]})
    [container] = template["spec"]["containers"]
    assert parsed(parsed(container["args"])["words"])["metrics_push"]
    [token] = [variable["valueFrom"] for variable in container["env"] if variable["name"] == "RAY_AUTH_TOKEN"]
    assert token["secretKeyRef"]["name"] == spec_of("raycluster")["authOptions"]["secretName"]


def test_the_server_is_probed_and_scraped_where_it_listens():
    resources = resources_of("kubernetes/server.yaml") | resources_of("prometheus/podmonitor.yaml")
    template = resources["Deployment"]["spec"]["template"]
    assert_valid_and_confined({"spec": template["spec"]})
    [container] = template["spec"]["containers"]
    [port] = container["ports"]
    assert port["containerPort"] == parsed(container["args"])["port"]
    assert container["livenessProbe"]["httpGet"] == {"path": "/api/health", "port": port["name"]}
    assert container["readinessProbe"]["httpGet"] == {"path": "/api/ready", "port": port["name"]}
    assert resources["Service"]["spec"]["selector"] == template["metadata"]["labels"]
    assert resources["PodMonitor"]["spec"]["selector"]["matchLabels"] == template["metadata"]["labels"]
    [endpoint] = resources["PodMonitor"]["spec"]["podMetricsEndpoints"]
    [token] = [variable["valueFrom"] for variable in container["env"] if variable["name"] == "FLOBJECT_TOKEN"]
    assert endpoint["authorization"]["credentials"] == token["secretKeyRef"]


@needs_promtool
def test_the_alerts_fire_when_they_should():
    result = subprocess.run(["promtool", "test", "rules", Path(__file__).with_name("alerts_test.yaml")], check=False)
    assert result.returncode == 0


def test_the_manual_lists_every_metric_of_a_run_and_of_the_alerts():
    manual = (DEPLOY.parent / "docs/monitoring.md").read_text()
    in_alerts = re.findall(r"flobject_(?:run|server)_(\w+)", (DEPLOY / "prometheus/alerts.yaml").read_text())
    for name in [*in_alerts, *(metric.name for metric in metrics.METRICS)]:
        assert f"`{name}" in manual


def test_the_image_copies_only_what_exists_and_ends_as_a_user():
    text, allowed = (DEPLOY / "Dockerfile").read_text(), (DEPLOY.parent / ".dockerignore").read_text().split()
    for source in (name for line in re.findall(r"^COPY (.*) \S+$", text, re.MULTILINE) for name in line.split()):
        assert (DEPLOY.parent / source).exists()
        assert f"!{source}" in allowed
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000"]
