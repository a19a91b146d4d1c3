"""`flobject submit`, on a cluster of several nodes with its data in S3."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import threading
import urllib.request
from dataclasses import asdict
from pathlib import Path

import pytest

from flobject_scale.media import jpeg
from tests.support.films import scenery
from tests.support.nodes import ray_cluster
from tests.support.prometheus import samples
from tests.support.s3 import KEYS, proxy, upload
from tests.support.stores import QUICK, contents, flobject_process, quick_store, rows

TOKEN = {"RAY_AUTH_TOKEN": secrets.token_hex(16)}


@pytest.fixture(scope="module")
def relay(s3):
    with proxy(s3.meta.endpoint_url) as server:
        yield server


@pytest.fixture(scope="module")
def cluster(relay):
    with ray_cluster(TOKEN | {"AWS_ENDPOINT_URL": relay.url}) as nodes:
        yield nodes


def submit(cluster, *arguments, cwd=None, token=TOKEN):
    return flobject_process("submit", "--address", cluster.url, *arguments, env=token, cwd=cwd)


class Outages:
    """Holds the two workers' writes in a stage until a node has gone, and its successor's worker has been probed."""

    def __init__(self, cluster, *places):
        self.cluster, self.probed = cluster, threading.Event()
        self.barriers = {place: threading.Barrier(2, self.replace_a_node, timeout=120) for place in places}
        self.passed = []

    def replace_a_node(self):
        self.passed.append(next(iter(self.barriers)))
        del self.barriers[self.passed[-1]]
        self.probed.clear()
        self.cluster.tell("remove")
        self.cluster.tell("add")
        self.probed.wait(120)

    def __call__(self, method, path):
        if method == "DELETE" and "/lease/" in path:
            self.probed.set()
        for place, barrier in list(self.barriers.items()):
            if method == "PUT" and place in path:
                barrier.wait()


def test_nodes_lost_in_extract_and_train_change_nothing(cluster, relay, s3, bucket, corpus, tmp_path):
    source = upload(s3, corpus, bucket, "it's $HOME; `films`")
    alone, store = (quick_store(f"s3://{bucket}/{name}") for name in ("alone", "on a cluster"))
    alone.run(source)
    (tmp_path / "list.csv").write_text("path\n" + "".join(f"{source}/clip{n}.mp4\n" for n in range(6)))
    (tmp_path / "my.toml").write_text("".join(f"{name} = {value!r}\n" for name, value in QUICK.items()))
    cluster.tell("have 2")
    relay.fault = outages = Outages(cluster, "/frames/", "/checkpoints/default/state/")

    result = submit(
        cluster, "--", "run", "list.csv", "--store", store.folder.uri, "--config=my.toml", "--json", cwd=tmp_path
    )
    assert result.returncode == 0, result.stderr
    assert len(outages.passed) == 2
    assert result.stderr.count("a worker was lost") == 2
    assert contents(store) == contents(alone)
    assert json.loads(result.stdout)["runs"][-1]["workers"] >= 2

    headers = {"Authorization": f"Bearer {TOKEN['RAY_AUTH_TOKEN']}"}
    jobs = urllib.request.urlopen(urllib.request.Request(f"{cluster.url}/api/jobs/", headers=headers)).read().decode()
    log = b"".join(store.folder.read(path) for path in store.folder.paths("log") if path.endswith(".json")).decode()
    assert "py_modules" in jobs
    for secret in (KEYS["AWS_SECRET_ACCESS_KEY"], TOKEN["RAY_AUTH_TOKEN"]):
        assert secret not in jobs + log + result.stderr


POOL = """
import json, sys, time
import ray
from flobject_scale.cluster.actors import RayPool
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

def actors():
    own = ray._private.state.actors(job_id=ray.get_runtime_context().job_id)
    return sum(each["State"] != "DEAD" for each in own.values())

with RayPool(None, "auto", Settings.of({"cluster.idle_seconds": 0.5}), Progress(), lambda: bool) as pool:
    counts = [actors() for _ in pool.map(time.sleep, [4, *[0] * 5])]
    with pool.on_gpus():  # this cluster has none, and no autoscaler
        list(pool.map(abs, [0]))
    print(json.dumps(counts), file=sys.__stdout__)
"""


def test_the_pool_asks_for_more_than_fits_lets_idle_workers_go_and_waits_for_no_gpu(cluster):
    cluster.tell("have 2")
    env = os.environ | TOKEN | {"RAY_ADDRESS": cluster.address}
    counts = json.loads(
        subprocess.run([sys.executable, "-c", POOL], env=env, stdout=subprocess.PIPE, check=True, timeout=120).stdout
    )
    assert counts[0] == 6
    assert counts[-1] == 1


def test_duplicates_clips_and_the_exit_status_come_through_a_job(cluster, s3, bucket, corpus, tmp_path):
    (tmp_path / "films").mkdir()
    for name in ("clip0.mp4", "clip1.mp4"):
        shutil.copy(corpus / name, tmp_path / "films")
    shutil.copy(corpus / "clip0.mp4", tmp_path / "films/twin.mp4")
    films = upload(s3, tmp_path / "films", bucket, "films")
    store = quick_store(tmp_path / "store")
    store.extract(films)
    cluster.tell("have 1")

    def job(*words):
        return submit(cluster, "--json", "--", *words, "--store=store", cwd=tmp_path)

    found = job("duplicates")
    assert found.returncode == 0, found.stderr
    assert f"{films}/twin.mp4" in found.stdout

    exported = job("export", "clips", "--out=clips", f"--source={films}/clip1.mp4")
    assert exported.returncode == 0, exported.stderr
    assert json.loads(exported.stdout)["written"] == len(list(tmp_path.glob("clips/**/*.mp4"))) == 1

    packed = job("export", "clips", f"--out=s3://{bucket}/set", "--format=webdataset", "--window=0.4")
    assert packed.returncode == 0, packed.stderr
    assert s3.list_objects_v2(Bucket=bucket, Prefix="set/shard-")["KeyCount"] == 1

    s3.put_object(Bucket=bucket, Key="films/bad.mp4", Body=b"no video")
    failed = job("extract", films)
    assert failed.returncode == 1
    assert json.loads(failed.stdout)["inputs"]["new_failed"] == 1


def test_a_users_file_and_the_options_for_monitoring_go_with_a_job(cluster, store, tmp_path):
    (tmp_path / "mine.py").write_text("def folder(frames): return [__file__] * len(frames)")
    cluster.tell("have 1")
    words = ["--json", "--", "compute", "mine.py:folder", "--store=store", "--metrics-file=job.prom"]
    result = submit(cluster, *words, cwd=tmp_path, token=TOKEN | {"FLOBJECT_LOG_FORMAT": "json"})
    assert result.returncode == 0, result.stderr
    assert "folder" in {json.loads(line).get("stage") for line in result.stderr.splitlines()}
    assert samples((tmp_path / "job.prom").read_text(), command="compute")["flobject_run_exit_status"] == 0
    assert json.loads(result.stdout)["frames"] == store.status().frames
    assert str(tmp_path / "mine.py") not in {row["folder"] for row in rows(store, "columns")}


BESIDE_AN_UNFIT_NODE = """
import json, os, sys, time
import ray
from flobject_scale.cluster.actors import RayPool
from flobject_scale.progress import Progress
from flobject_scale.settings import Settings

def check():
    assert "UNFIT" not in os.environ

def task(seconds):
    time.sleep(seconds)
    return "UNFIT" in os.environ

with RayPool(None, "auto", Settings.of({"faults.backup_seconds": 0}), Progress(), lambda: check) as pool:
    pool.ready  # both nodes are checked
    with pool.reserving(pool.reservation + 1):  # this takes a new worker, which has to avoid the unfit node
        were_unfit = list(pool.map(task, [1, 1]))
    actors = ray._private.state.actors(job_id=ray.get_runtime_context().job_id).values()
    print(json.dumps([were_unfit, sum(actor["Pid"] > 0 for actor in actors)]), file=sys.__stdout__)
"""


def test_a_node_that_fails_its_check_costs_only_itself(cluster):
    cluster.tell("have 1")
    cluster.tell("add UNFIT=1")
    env = os.environ | TOKEN | {"RAY_ADDRESS": cluster.address}
    command = [sys.executable, "-c", BESIDE_AN_UNFIT_NODE]
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120, check=False)
    cluster.tell("have 0")
    assert result.returncode == 0, result.stderr
    were_unfit, started_actors = json.loads(result.stdout)
    assert were_unfit == [False, False]
    assert started_actors == 3  # one on each node, and the new one
    assert result.stderr.count("leaving out node") == 1


def test_a_node_without_keys_is_named_and_a_waiting_job_can_be_stopped(cluster, s3, bucket, corpus):
    command = ["--", "extract", upload(s3, corpus, bucket, "films"), "--store", f"s3://{bucket}/store"]
    cluster.tell("have 0")
    job = submit(cluster, "--detach", *command).stdout.strip()
    cluster.tell("add AWS_SECRET_ACCESS_KEY=wrong")
    refused = submit(cluster, "--follow", job)
    assert refused.returncode == 1
    assert "cannot use the store" in refused.stderr
    assert "Traceback" not in refused.stderr

    cluster.tell("have 0")
    waiting = submit(cluster, "--detach", *command).stdout.strip()
    assert json.loads(submit(cluster, "--stop", waiting, "--json").stdout)["status"] == "stopped"
    assert [line.split()[:2] for line in submit(cluster, "--list").stdout.splitlines()][-2:] == [
        [job, "failed"],
        [waiting, "stopped"],
    ]


def test_a_wrong_token_is_refused(cluster):
    result = submit(cluster, "--list", token={"RAY_AUTH_TOKEN": "wrong"})
    assert result.returncode == 1
    assert "RAY_AUTH_TOKEN" in result.stderr
    assert result.stderr.count("\n") == 1


def test_a_batch_of_searches_gives_the_hits_of_single_ones(cluster, reference, s3, bucket, tmp_path):
    for seed in range(5):
        (tmp_path / f"{seed}.jpg").write_bytes(jpeg.encode(scenery(seed), 90))
    pictures = upload(s3, tmp_path, bucket, "queries")
    store = quick_store(upload(s3, Path(reference.folder.uri), bucket, "store"))
    cluster.tell("have 1")
    result = submit(cluster, "--json", "--", "search", pictures, "-k", "2", "--store", store.folder.uri)
    assert result.returncode == 0, result.stderr
    expected = [[asdict(hit) for hit in store.search(f"{pictures}/{seed}.jpg", k=2)] for seed in range(5)]
    assert [json.loads(line)["hits"] for line in result.stdout.splitlines()] == expected
