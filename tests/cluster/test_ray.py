"""The real command on embedded Ray."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil

from flobject_scale import open_store
from flobject_scale.cluster import thrifty
from flobject_scale.ingest import dispatch
from tests.support.s3 import upload
from tests.support.stores import FLOBJECT, QUICK, QUICK_OPTIONS, contents, dying_run, quick_store, run_and_outlast

GUARD = str(Path(__file__).parents[1] / "support/loopback")


def test_the_guard_notices_an_outside_host(tmp_path):
    pretend = "import sys; sys.audit('socket.connect', None, ('192.0.2.1', 80))"  # an event alone: no socket exists
    env = os.environ | {"PYTHONPATH": GUARD, "NETWORK_NOTES": str(tmp_path / "notes")}
    assert subprocess.run([sys.executable, "-c", pretend], env=env, capture_output=True).returncode
    assert "refused 192.0.2.1" in (tmp_path / "notes").read_text()


def test_two_workers_give_the_same_store_and_stay_on_loopback(corpus, expected, tmp_path, default_threads):
    notes, store = tmp_path / "notes", quick_store(tmp_path / "store")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"HOME": str(tmp_path), "PYTHONPATH": GUARD, "NETWORK_NOTES": str(notes)}
    run = psutil.Popen([FLOBJECT, "run", corpus, "--store", store.folder.uri, "--workers=2", *QUICK_OPTIONS], env=env)
    listening = set()

    def look(processes):
        sockets = [found for process in processes for found in process.net_connections()]
        listening.update(found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN)

    assert run_and_outlast(run, look) == 0
    assert {address.removeprefix("::ffff:") for address in listening} - {"::1"} == {"127.0.0.1"}
    assert set(notes.read_text().splitlines()) == {"guarded"}
    assert notes.read_text().count("guarded") >= 5
    assert contents(store) == expected


def test_work_that_turns_out_long_moves_to_ray_and_gives_the_same_store(corpus, expected, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(thrifty, "_START_SECONDS", 0)
    monkeypatch.setattr(thrifty.joblib, "cpu_count", lambda: 2)
    for name in ("_SECONDS_A_MEGABYTE", "_SECONDS_AN_INPUT"):
        monkeypatch.setattr(dispatch, name, 0)
    store = open_store(tmp_path / "store", settings=QUICK)
    store.run(corpus)
    said = capfd.readouterr().err
    assert 0 <= said.index("starting workers") < said.index("extract: ")
    assert contents(store) == expected


def test_a_worker_killed_in_training_changes_nothing(s3, bucket, corpus, expected, tmp_path):
    source, store = upload(s3, corpus, bucket, "films"), quick_store(f"s3://{bucket}/store")
    store.extract(source)
    arguments = ["train", "--store", store.folder.uri, "--workers=2", *QUICK_OPTIONS]
    status, operations = dying_run(
        arguments, tmp_path / "journal", below="checkpoints/default/state", at=2, victim="writer"
    )
    assert status == 0
    assert sum(line.startswith("write") for line in operations) == 5  # the killed one is done again
    assert contents(store)["model"] == expected["model"]


def test_nothing_outlives_a_killed_driver(corpus, tmp_path):
    arguments = ["run", corpus, "--store", tmp_path / "store", "--workers=1", *QUICK_OPTIONS]
    assert dying_run(arguments, tmp_path / "journal", at=3)[0] == -signal.SIGKILL  # it asserts that none survives


def test_ctrl_c_stops_quietly_and_the_run_resumes(corpus, expected, tmp_path):
    store = quick_store(tmp_path / "store")
    command = [FLOBJECT, "run", corpus, "--store", store.folder.uri, "--workers=1", *QUICK_OPTIONS]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits SIG_IGN
    options = {"stderr": subprocess.PIPE, "text": True, "start_new_session": True, "preexec_fn": as_in_a_terminal}
    with psutil.Popen(command, **options) as run:
        next(line for line in run.stderr if line.startswith("vocabulary"))
        os.killpg(run.pid, signal.SIGINT)
        assert run_and_outlast(run) == 130
        assert "Traceback" not in run.stderr.read()
    store.run(corpus)
    assert contents(store) == expected
