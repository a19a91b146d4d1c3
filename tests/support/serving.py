"""The real `flobject serve`, on a free port."""

import json
import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from urllib.parse import urlsplit

from tests.support.stores import FLOBJECT


@contextmanager
def served(uri, *options, env=None, stderr=None):
    command = [FLOBJECT, "serve", "--store", str(uri), "--port=0", "--json", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, env=os.environ | (env or {})) as server:
        try:
            yield SimpleNamespace(url=json.loads(server.stdout.readline())["url"], pid=server.pid)
        finally:
            server.terminate()


@contextmanager
def behind_tls(url, folder):
    """The address of a proxy on loopback that ends TLS, and passes everything else on as it is."""
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                suppress(OSError),
                context.wrap_socket(self.request, server_side=True) as client,
                socket.create_connection(("127.0.0.1", urlsplit(url).port)) as server,
            ):
                while data := (ready := select.select([client, server], [], [])[0][0]).recv(2**16):
                    (server if ready is client else client).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"https://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()
