"""A real S3 server on loopback, and a proxy that makes it unreliable."""

import http.client
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3

KEYS = {"AWS_ACCESS_KEY_ID": "test-user", "AWS_SECRET_ACCESS_KEY": "test-password"}
ENVIRONMENT = KEYS | {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}
HAS_MINIO = shutil.which("minio") is not None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def s3_server(folder, user=KEYS["AWS_ACCESS_KEY_ID"], password=KEYS["AWS_SECRET_ACCESS_KEY"]):
    """MinIO if it is installed, and moto if not. Yields a client, whose `meta.endpoint_url` is the address."""
    port = free_port()
    if HAS_MINIO:
        addresses = ["--address", f"127.0.0.1:{port}", "--console-address", f"127.0.0.1:{free_port()}"]
        command = ["minio", "--certs-dir", folder / "certs", "server", *addresses, folder / "data"]
    else:
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    server = subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        keys = {"aws_access_key_id": user, "aws_secret_access_key": password, "region_name": "us-east-1"}
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys)
        for attempts_left in reversed(range(100)):
            try:
                client.list_buckets()
                break
            except Exception:
                if not attempts_left:
                    raise
                time.sleep(0.2)
        yield client
    finally:
        server.kill()
        server.wait()


def upload(client, folder, bucket, prefix):
    for path in folder.rglob("*"):
        if path.is_file():
            client.put_object(Bucket=bucket, Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())
    return f"s3://{bucket}/{prefix}"


def random_faults(share, seed):
    choose = random.Random(seed)
    faults = [(503, "SlowDown"), (500, "InternalError"), "drop request", "drop answer", "cut answer"]
    return lambda method, path: choose.choice(faults) if choose.random() < share else None


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.fault(self.command, self.path)
        self.server.requests.append((self.command, self.path, self.headers.get("Range"), fault))
        self.close_connection = isinstance(fault, str)
        if fault == "drop request":
            return
        if isinstance(fault, tuple):
            status, data = fault[0], f"<Error><Code>{fault[1]}</Code><Message>{fault[1]}</Message></Error>".encode()
            headers = [("Content-Length", str(len(data)))]
        else:
            upstream = http.client.HTTPConnection(self.server.upstream)
            upstream.request(self.command, self.path, body, dict(self.headers))
            answer = upstream.getresponse()
            status, headers, data = answer.status, answer.getheaders(), answer.read()
            upstream.close()
        if fault != "drop answer":
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(
                b"" if self.command == "HEAD" else data[: len(data) // 2 if fault == "cut answer" else None]
            )

    do_GET = do_PUT = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass


@contextmanager
def proxy(endpoint_url, fault=lambda method, path: None):
    """`fault` gives None, a status with an S3 error code, or one of the mishaps in `random_faults`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        server.upstream, server.fault, server.requests = endpoint_url.removeprefix("http://"), fault, []
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
