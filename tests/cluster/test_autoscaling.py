"""The pool under Ray's autoscaler, on a cluster that rests at no nodes."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.nodes import ray_cluster
from tests.support.stores import QUICK_OPTIONS, flobject_process

TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}


@pytest.fixture(scope="module")
def worker_gb(reference):
    """A small node's memory. Training on the corpus takes two of them."""
    return round(reference.status().models["default"]["tokens"] * 12 * 0.75) / 1e9


@pytest.fixture(scope="module")
def cluster(worker_gb):
    groups = {
        "small": ({"CPU": 1, "memory": round(worker_gb * 1e9)}, 2),
        "gpu": ({"CPU": 1, "GPU": 1, "memory": 10**9}, 1),
        "large": ({"CPU": 2, "memory": 4 * 10**9}, 1),
    }
    with ray_cluster(TOKEN, groups) as nodes:
        yield nodes


def test_training_waits_for_the_nodes_that_it_needs(cluster, worker_gb, store):
    options = ["--address", cluster.address, f"--set=cluster.worker_gb={worker_gb}", *QUICK_OPTIONS]
    result = flobject_process("train", "--model=again", "--store", store.folder.uri, *options, env=TOKEN)
    assert result.returncode == 0, result.stderr
    assert store.analyzer("again").to_bytes() == store.analyzer().to_bytes()


@pytest.fixture(scope="module")
def seen(cluster, worker_gb, tmp_path_factory):
    """What the driver in `pool_tour.py` saw."""
    tour, notes = Path(__file__).parents[1] / "support/pool_tour.py", tmp_path_factory.mktemp("tour")
    command = [sys.executable, "-P", tour, cluster.address, str(worker_gb), notes]
    return json.loads(
        subprocess.run(command, env=os.environ | TOKEN, stdout=subprocess.PIPE, check=True, timeout=240).stdout
    )


def test_tasks_are_cut_for_workers_that_are_yet_to_come(seen):
    assert seen["size"] == 8


def test_work_starts_on_cpus_and_moves_to_a_gpu_group_that_had_no_node(seen):
    assert seen["on_gpus"][0]["GPU"] == 0
    assert seen["on_gpus"][-1]["GPU"] == 0.25


def test_a_worker_sees_a_gpu_only_if_it_has_a_share(seen):
    assert seen["on_gpus"][-1]["visible"] == "0"
    assert seen["no_share"]["visible"] == ""


def test_a_node_is_added_for_a_larger_reservation(seen):
    assert seen["reserving"][-1]["memory"] == 3e9


def test_a_reservation_that_no_group_meets_takes_the_largest_node(seen):
    assert 2e9 < seen["too_large"]["memory"] <= 4e9


def test_the_usual_reservation_comes_back(seen, worker_gb):
    assert seen["afterwards"]["memory"] == pytest.approx(worker_gb * 1e9, abs=1)


def test_the_wait_for_memory_ends_when_the_cluster_stops_growing(seen):
    assert seen["most_memory"] == 4e9


def test_losses_are_counted_for_each_task_apart(seen):
    assert seen["survivors"] == 2


def test_a_task_that_ends_every_worker_stops_the_run(seen):
    assert "workers were lost on one task" in seen["hopeless"]
