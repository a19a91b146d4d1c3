"""Downloads that fail, against a server on loopback that plays the hub and the proxy."""

import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import hf_hub_download

from flobject_scale.encoders.models import hub
from flobject_scale.errors import NoWeightsError
from tests.support.stores import flobject_process


class Unhelpful(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


class BusyHub(Unhelpful):
    """Answers the first download with 503."""

    def do_HEAD(self):
        self.server.paths.append(self.path)
        self.send_response(200)
        for name, value in {"X-Repo-Commit": self.path.split("/")[-2], "ETag": "abc", "Content-Length": "2"}.items():
            self.send_header(name, value)
        self.end_headers()

    def do_GET(self):
        if self.server.is_busy:
            self.server.is_busy = False
            self.send_error(503)
        else:
            self.do_HEAD()
            self.wfile.write(b"{}")


def test_a_busy_hub_is_asked_again_and_for_the_pinned_revision(tmp_path, monkeypatch):
    model = "facebook/dinov2-small"
    with ThreadingHTTPServer(("127.0.0.1", 0), BusyHub) as server:
        server.paths = []
        server.is_busy = True
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        path = hub.downloaded(model, "config.json")
        server.shutdown()
    assert path.read_text() == "{}"
    assert set(server.paths) == {f"/{model}/resolve/{hub.REVISIONS[model]}/config.json"}
    assert hub.cached(model, "config.json") == path


def test_a_model_with_no_pinned_revision_is_found_where_the_hub_client_finds_it(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    commit = "a" * 40
    for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
        path = tmp_path / "models--someone--model" / name
        path.parent.mkdir(parents=True)
        path.write_text(text)
    expected = hf_hub_download("someone/model", "config.json", local_files_only=True)
    assert str(hub.cached("someone/model", "config.json")) == expected
    with pytest.raises(NoWeightsError):
        hub.cached("someone/model", "model.safetensors")


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Unhelpful) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("proxy", ["http://{}", "http://{}:no-port"], ids=["refusing", "mistyped"])
def test_without_the_weights_a_run_stops_at_once_and_names_both_cures(corpus, tmp_path, address, proxy):
    env = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"https://{address}"}
    env |= {"https_proxy": proxy.format(address)}
    [line] = flobject_process("run", corpus, "--store", tmp_path / "store", env=env).stderr.splitlines()
    assert line.startswith("error: facebook/dinov2-small is not on this machine and cannot be downloaded")
    assert "features.model=FOLDER" in line
    assert "--features classic" in line
    assert not (tmp_path / "store").exists()


def test_without_the_weights_the_demo_says_so_and_runs_classic(tmp_path):
    env = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = flobject_process(
        "demo", "--out", tmp_path / "demo", "--workers=0", "--set=extract.size=64", "--json", env=env
    )
    assert "so the demo uses classic" in done.stderr
    assert json.loads(done.stdout.splitlines()[0])["features"] == "classic"
