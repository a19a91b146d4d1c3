"""Downloads that fail, against a server on loopback that plays the hub and the proxy."""

import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.stores import flobject


class Unhelpful(BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.send_error(407)

    def log_message(self, *_):
        pass


@pytest.fixture
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), Unhelpful) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("proxy", ["http://{}", "http://{}:no-port"], ids=["refusing", "mistyped"])
def test_a_proxy_error_is_one_line(tmp_path, address, proxy):
    env = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
    env |= {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path), "HF_ENDPOINT": f"https://{address}"}
    env |= {"https_proxy": proxy.format(address)}
    done = flobject("extract", tmp_path, "--store", tmp_path / "store", "--features=learned", "--workers=0", env=env)
    assert done.stderr.startswith("error: facebook/dinov2-small is no folder here, and its config.json cannot be down")
