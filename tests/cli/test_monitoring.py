"""A batch command's metrics and its JSON log."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from importlib import metadata

import pytest
import requests
from tenacity import retry, stop_after_delay, wait_fixed

from flobject_scale.monitoring import monitored
from flobject_scale.progress import Progress
from tests.support.prometheus import complaints_of_promtool, needs_promtool, samples
from tests.support.stores import QUICK_OPTIONS, flobject, flobject_process

LAST_SUCCESS = "flobject_run_last_success_timestamp_seconds"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture(scope="module")
def watched(corpus, tmp_path_factory):
    """An `extract` of one good file and one bad one, with a JSON log and a file of metrics."""
    folder = tmp_path_factory.mktemp("watched")
    (folder / "films").mkdir()
    shutil.copy(next(corpus.rglob("clip0.mp4")), folder / "films")
    (folder / "films/private\nname.mp4").write_text("no video")
    options = ["--store=store", "--workers=0", "--metrics-file=run.prom", "--metrics-label=team=a", *QUICK_OPTIONS]
    result = flobject_process("--log-format=json", "extract", "films", *options, cwd=folder)
    assert result.returncode == 0, result.stderr
    return (folder / "run.prom").read_text(), [json.loads(line) for line in result.stderr.splitlines()]


def test_the_file_says_how_a_run_ended(watched):
    text, _ = watched
    run = samples(text, command="extract", team="a")
    assert run["flobject_run_exit_status"] == 0
    assert run["flobject_run_active"] == 0
    assert run["flobject_run_inputs_processed"] == 2
    assert run["flobject_run_inputs_failed"] == 1
    assert run["flobject_run_commits_total"] >= 3
    assert run[LAST_SUCCESS] > run["flobject_run_start_timestamp_seconds"]
    stage = samples(text, stage="extract")
    assert stage["flobject_run_stage_done"] == pytest.approx(stage["flobject_run_stage_size"])
    assert "mp4" not in text


@needs_promtool
def test_prometheus_accepts_the_file(watched):
    text, _ = watched
    assert complaints_of_promtool(text) == ""


def test_the_json_log_has_levels_and_figures(watched):
    _, records = watched
    [warning] = [record for record in records if record["level"] == "WARNING"]
    assert warning["source"].endswith("private\nname.mp4")
    [progress] = [record for record in records if record.get("stage") == "extract" and record["finished"]]
    assert progress["done"] == pytest.approx(progress["total"])


def test_a_failure_keeps_the_last_success_and_other_commands_metrics(store, tmp_path):
    file = tmp_path / "flobject.prom"
    options = ["--store", store.folder.uri, "--workers=0", "--metrics-file", file]
    flobject("compact", *options)
    flobject("index", *options)
    before = file.read_text()
    assert flobject("index", "--by=nonsense", *options).returncode == 2
    index = samples(file.read_text(), command="index")
    assert index["flobject_run_exit_status"] == 2
    assert index[LAST_SUCCESS] == samples(before, command="index")[LAST_SUCCESS]
    assert samples(file.read_text(), command="compact") == samples(before, command="compact")


def test_the_port_shows_a_stage_while_it_runs_and_closes_afterwards():
    port = free_port()
    with monitored("run", listen=str(port)), Progress(quiet=True).task("features", 10, "frames") as advance:
        advance(4)
        text = requests.get(f"http://127.0.0.1:{port}/metrics").text
    assert samples(text, stage="features")["flobject_run_stage_done"] == 4
    assert samples(text, stage="features")["flobject_run_stage_active"] == 1
    assert "flobject_run_exit_status" not in samples(text)
    with pytest.raises(requests.ConnectionError):
        requests.get(f"http://127.0.0.1:{port}/metrics")


@pytest.mark.skipif(not shutil.which("prometheus-pushgateway"), reason="the Pushgateway is not installed")
def test_a_pushgateway_keeps_the_last_success_and_no_old_stage():
    address = f"127.0.0.1:{free_port()}"
    url = f"http://{address}"
    get = retry(stop=stop_after_delay(30), wait=wait_fixed(0.05))(requests.get)
    command = ["prometheus-pushgateway", f"--web.listen-address={address}", "--persistence.file="]
    with subprocess.Popen(command) as gateway:
        try:
            get(url)
            with monitored("export clips", pushgateway=url), Progress(quiet=True).task("export", 1, "clips"):
                pass
            with pytest.raises(KeyboardInterrupt), monitored("export clips", pushgateway=url):
                raise KeyboardInterrupt
            run = samples(get(f"{url}/metrics").text, command="export clips")
        finally:
            gateway.terminate()
    assert run["flobject_run_exit_status"] == 130
    assert run[LAST_SUCCESS] <= run["flobject_run_start_timestamp_seconds"]
    assert "flobject_run_stage_size" not in run


def test_a_pushgateway_that_is_down_costs_one_warning(store):
    result = flobject("compact", "--store", store.folder.uri, f"--metrics-push=http://127.0.0.1:{free_port()}")
    assert result.returncode == 0
    assert result.stderr.count("warning: the metrics are not current") == 1


def test_a_batch_of_queries_reports_how_it_ended(store, tmp_path):
    flobject("search", tmp_path / "missing.jpg", "--store", store.folder.uri, "--metrics-file", tmp_path / "m.prom")
    assert samples((tmp_path / "m.prom").read_text(), command="search")["flobject_run_exit_status"] == 2


def test_submit_reports_a_cluster_that_it_cannot_reach(tmp_path):
    address = f"http://127.0.0.1:{free_port()}"
    flobject("submit", "--address", address, "--metrics-file", tmp_path / "m.prom", "--", "index", "--store=s")
    submit = samples((tmp_path / "m.prom").read_text(), command="submit")
    assert submit["flobject_run_exit_status"] == 1
    assert "flobject_run_inputs_failed" not in submit


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["index", "--metrics-port=http"], "HOST:PORT"),
        (["index", "--metrics-file=no/folder.prom"], "cannot write"),
        (["index", "--metrics-file=notes.txt"], "other than metrics"),
        (["index", "--metrics-file=m.prom", "--metrics-label=team"], "NAME=VALUE"),
        (["index", "--metrics-file=m.prom", "--metrics-label=stage=a"], "already"),
        (["submit", "--address=http://127.0.0.1:9", "index", "--metrics-push=http://a:b@127.0.0.1"], "no password"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(tmp_path, words, complaint):
    (tmp_path / "notes.txt").write_text("my own notes\n")
    result = flobject(*words, "--store=store", cwd=tmp_path)
    assert result.returncode != 0
    assert complaint in result.stderr
    assert (tmp_path / "notes.txt").read_text() == "my own notes\n"


def json_log_of(code):
    prelude = "import os, warnings; from flobject_scale import logs; logs.switch_to_json()\n"
    result = subprocess.run([sys.executable, "-c", prelude + code], capture_output=True, text=True)
    return result.returncode, [json.loads(line) for line in result.stderr.splitlines()]


def test_libraries_children_and_faults_are_json_too():
    _, records = json_log_of(r"os.write(2, b'\xff\n'); os.system('echo child >&2'); warnings.warn('old'); 1 / 0")
    by_level = {record["level"]: record for record in records}
    assert [record["message"] for record in records if record["level"] == "INFO"] == ["\\xff", "child"]
    assert "old" in by_level["WARNING"]["message"]
    assert "ZeroDivisionError" in by_level["CRITICAL"]["traceback"]


def test_the_last_words_of_a_killed_process_are_logged():
    status, [record] = json_log_of("os.write(2, b'error: no newline'); os.kill(os.getpid(), 9)")
    assert status == -signal.SIGKILL
    assert record["message"] == "no newline"


def test_a_wrong_call_is_json_too():
    result = flobject_process("run", "--nonsense", env={"FLOBJECT_LOG_FORMAT": "json"})
    *_, last = map(json.loads, result.stderr.splitlines())
    assert last["level"] == "ERROR"
    assert "--nonsense" in last["message"]


def test_the_version_is_the_packages():
    assert flobject("--version").stdout == f"flobject {metadata.version('flobject-scale')}\n"
