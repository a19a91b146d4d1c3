"""A real S3 server on loopback, and a proxy that makes it, or another cloud's emulator, unreliable."""

import http.client
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import boto3
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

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


STALLS = ["stall request", "stall answer", "stall body"]
THROTTLING = [(400, "Throttling"), (400, "RequestLimitExceeded"), (429, "TooManyRequests")]


def at_first(*faults):
    """Faults for `proxy`: these for its first requests, and then none."""
    waiting = iter(faults)
    return lambda *_: next(waiting, None)


def random_faults(share, seed, *, stalls=False, throttling=()):
    """Faults for `proxy`. A stall lasts until the client hangs up, and so costs its `stall_seconds`."""
    choose = random.Random(seed)
    faults = [(503, "SlowDown"), (500, "InternalError"), "drop request", "drop answer", "cut answer"]
    faults += STALLS * stalls + list(throttling)
    return lambda method, path: choose.choice(faults) if choose.random() < share else None


def like_gcs(method, headers):
    """Ignores `If-None-Match`, refuses checksums, and answers 404 to deleting a missing key."""
    headers.pop("if-none-match", None)
    if any(name.startswith(("x-amz-checksum", "x-amz-sdk-checksum", "x-amz-trailer")) for name in headers):
        return 400, "InvalidArgument"
    return "missing is 404" if method == "DELETE" else None


def like_backblaze(method, headers):
    return (501, "NotImplemented") if method == "PUT" and "if-none-match" in headers else None


def like_object_lock(method, headers):
    has_checksum = any(name.startswith(("content-md5", "x-amz-checksum")) for name in headers)
    return (400, "InvalidRequest") if method == "PUT" and not has_checksum else None


def like_no_bulk_deletes(method, headers):
    return (501, "NotImplemented") if method == "POST" else None


def like_requester_pays(method, headers):
    return None if headers.get("x-amz-request-payer") == "requester" else (403, "AccessDenied")


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle_expect_100(self):
        return True  # `relay` answers, unless it stalls

    def relay(self):
        fault = self.server.fault(self.command, self.path)
        self.server.requests.append((self.command, self.path, self.headers.get("Range"), fault))
        self.server.received += int(self.headers.get("Content-Length", 0))
        self.close_connection = isinstance(fault, str)
        if fault == "stall request":
            return self.rfile.read()
        if self.headers.get("Expect"):
            super().handle_expect_100()
        if fault == "stall upload":
            return self.server.closing.wait()
        length = int(self.headers.get("Content-Length", 0))
        body = b"".join(self.rfile.read(size) for _, size in _steps(length, fault))
        if fault == "drop request" or len(body) < length:
            return None
        status, headers, data = self.error(*fault) if isinstance(fault, tuple) else self.answer(body)
        if fault not in ("drop answer", "stall answer"):
            self.send_response_only(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            data = b"" if self.command == "HEAD" else data
            for start, size in _steps(len(data) // (2 if fault in ("cut answer", "stall body") else 1), fault):
                self.wfile.write(data[start : start + size])
        # After a whole answer the client would send its next request here, and that would stall too.
        return self.rfile.read() if fault == "stall answer" or (fault == "stall body" and data) else None

    def answer(self, body):
        headers = {name.lower(): value for name, value in self.headers.items()}
        if self.server.dialect:
            quirk = self.server.dialect(self.command, headers)
            if isinstance(quirk, tuple):
                return self.error(*quirk)
            if quirk == "missing is 404" and self.forward("HEAD", self.signed("HEAD", headers))[0] == 404:
                return self.error(404, "NoSuchKey")
            headers = self.signed(self.command, headers, body)
        return self.forward(self.command, headers, body)

    def signed(self, method, headers, body=b""):
        """The client's signature does not cover a changed request."""
        request = AWSRequest(method, f"{self.server.url}{self.path}", headers, body)
        S3SigV4Auth(Credentials(*KEYS.values()), "s3", "us-east-1").add_auth(request)
        return dict(request.headers)

    def forward(self, method, headers, body=b""):
        with closing(http.client.HTTPConnection(self.server.upstream)) as upstream:
            upstream.request(method, self.path, body, headers)
            answer = upstream.getresponse()
            data = answer.read()
            # These two are about the upstream connection, and not about ours.
            headers = [header for header in answer.getheaders() if header[1] not in ("chunked", "keep-alive")]
            if "Content-Length" not in answer.headers:
                headers.append(("Content-Length", str(len(data))))
            return answer.status, headers, data

    def error(self, status, code, message=None):
        """Google's API answers in JSON, and the others in XML."""
        message = message or code
        if "/storage/v1/" in self.path:
            kind, text = "json", json.dumps({"error": {"message": message, "errors": [{"reason": code}]}})
        else:
            kind, text = "xml", f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
        headers = {"Content-Length": str(len(text.encode())), "Content-Type": f"application/{kind}"}
        return status, [*headers.items(), ("x-ms-error-code", code)], text.encode()

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def log_message(self, *_):
        pass


def _steps(length, fault):
    """The start and size of each part of a body. A slow link takes two seconds over them."""
    size = max(1, length // 40 if fault == "slow" else length)
    for start in range(0, length, size):
        if fault == "slow":
            time.sleep(0.05)
        yield start, min(size, length - start)


@contextmanager
def proxy(endpoint_url, fault=lambda method, path: None, dialect=None):
    """`fault` gives None, a status with an S3 error code, a mishap of `random_faults`, "stall upload" or "slow".

    `dialect` is one of the `like_` functions.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), _Relay) as server:
        server.upstream, server.fault, server.requests = endpoint_url.removeprefix("http://"), fault, []
        server.received = 0
        server.url, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        server.dialect, server.closing = dialect, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
