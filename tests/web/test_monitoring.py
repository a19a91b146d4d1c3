"""The server's probes, metrics and access log."""

import asyncio
import json
import shutil
import threading
from types import SimpleNamespace

import pytest
import requests
from tenacity import retry, retry_if_result, stop_after_delay, wait_fixed

from flobject_scale.web import readiness
from tests.support.prometheus import complaints_of_promtool, needs_promtool, samples
from tests.support.serving import served

TOKEN = "the-secret-token"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}


@pytest.fixture(scope="module")
def server(reference, tmp_path_factory):
    folder = tmp_path_factory.mktemp("watched-server")
    store = shutil.copytree(reference.folder.uri, folder / "store")
    env = {"FLOBJECT_TOKEN": TOKEN, "FLOBJECT_LOG_FORMAT": "json"}
    with (folder / "log").open("w") as log, served(store, env=env, stderr=log) as running:
        yield SimpleNamespace(url=running.url, store=store, log=folder / "log")


def metrics(server):
    return requests.get(f"{server.url}/metrics", headers=AUTHORISED).text


def ready_answer(server, status):
    """The probe's answer once it has that status; a check's result lasts a second."""
    until = retry_if_result(lambda response: response.status_code != status)
    return retry(retry=until, stop=stop_after_delay(30), wait=wait_fixed(0.1))(requests.get)(f"{server.url}/api/ready")


def test_metrics_are_guarded_like_the_api(server):
    assert requests.get(f"{server.url}/metrics").status_code == 401
    from_other_site = AUTHORISED | {"Sec-Fetch-Site": "cross-site"}
    assert requests.get(f"{server.url}/metrics", headers=from_other_site).status_code == 403


def test_requests_are_counted_and_logged_by_route_alone(server):
    for path in ("api/search?text=private", "api/frames/private/image", "private"):
        requests.get(f"{server.url}/{path}", headers=AUTHORISED)
    requests.request("PRIVATE", f"{server.url}/api/store", headers=AUTHORISED)
    text = metrics(server)
    route = "/api/frames/{frame_id}/image"
    assert samples(text, route=route, status="404")["flobject_server_requests_total"] == 1
    log = server.log.read_text()
    assert [record["status"] for record in map(json.loads, log.splitlines()) if record.get("route") == route] == [404]
    assert "private" not in (text + log).lower()
    assert TOKEN not in text + log


@needs_promtool
def test_prometheus_accepts_the_metrics(server):
    assert complaints_of_promtool(metrics(server)) == ""


def test_readiness_follows_the_store_and_liveness_does_not(server):
    ready_answer(server, 200)
    away = server.store.rename(server.store.with_name("away"))
    assert str(server.store) not in ready_answer(server, 503).text
    assert str(server.store) in requests.get(f"{server.url}/api/ready", headers=AUTHORISED).text
    assert samples(metrics(server))["flobject_server_ready"] == 0
    assert requests.get(f"{server.url}/api/health").status_code == 200
    away.rename(server.store)
    assert ready_answer(server, 200).json() == {"status": "ready"}


def test_a_store_that_hangs_is_not_ready_and_is_asked_once(reference, monkeypatch):
    monkeypatch.setattr(readiness, "_PATIENCE_SECONDS", 0.1)
    is_released = threading.Event()
    calls = []

    def hang():
        calls.append(1)
        is_released.wait()
        return reference.reader.catalogue()

    async def probe_twice():
        probe = readiness.Readiness(SimpleNamespace(catalogue=hang))
        try:
            return [await probe.check(), await probe.check()]
        finally:
            is_released.set()

    assert all("has not answered" in check.problem for check in asyncio.run(probe_twice()))
    assert len(calls) == 1
