"""A MinIO server behind a relay that delays every byte, as a cloud's object store is behind a network."""

import asyncio
import multiprocessing
import os
import re
import socket
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from unittest import mock

from tests.support import s3

ROUND_TRIP_SECONDS = 0.03
_REQUEST_LINE = re.compile(rb"(GET|PUT|POST|HEAD|DELETE) (/\S*) HTTP/1\.1\r\n")


@dataclass
class Request:
    method: str
    path: str
    started: float
    ended: float
    sent: int = 0  # bytes, with the headers
    received: int = 0


def round_trips(requests):
    """The length of the longest chain of requests in which each began after the one before had ended."""
    count = 0
    free_at = 0
    for request in sorted(requests, key=lambda request: request.ended):
        if request.started >= free_at:
            count += 1
            free_at = request.ended
    return count


@dataclass
class DistantBucket:
    uri: str
    client: object  # of boto3, which goes straight to the server
    _pipe: object

    def requests(self):
        """The requests that have passed the relay since the last call."""
        self._pipe.send("report")
        return self._pipe.recv()


@contextmanager
def distant_bucket(folder, name="bench", seconds=ROUND_TRIP_SECONDS):
    """Serve a bucket from a folder, and point this process and its children at it through the relay."""
    with s3.s3_server(folder) as client, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        with suppress(client.exceptions.BucketAlreadyOwnedByYou):
            client.create_bucket(Bucket=name)
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        upstream = int(client.meta.endpoint_url.rpartition(":")[2])
        relay = context.Process(target=_run_relay, args=(listener, upstream, seconds / 2, theirs), daemon=True)
        relay.start()
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{listener.getsockname()[1]}"}
        try:
            bucket = DistantBucket(f"s3://{name}", client, ours)
            bucket.requests()  # waits for the relay to start
            with mock.patch.dict(os.environ, s3.ENVIRONMENT | endpoint):
                yield bucket
        finally:
            relay.kill()
            relay.join()


def _run_relay(listener, upstream, one_way_seconds, pipe):
    asyncio.run(_relay(listener, upstream, one_way_seconds, pipe))


async def _relay(listener, upstream, one_way_seconds, pipe):
    """Pass each connection's bytes on after a delay, and note its requests."""
    loop = asyncio.get_running_loop()
    requests = []

    def report():
        pipe.recv()
        pipe.send(requests)
        requests.clear()

    async def forward(reader, writer, note):
        with suppress(ConnectionError):
            while data := await reader.read(2**22):
                note(data)
                loop.call_later(one_way_seconds, writer.write, data)
        loop.call_later(one_way_seconds, writer.close)

    async def connect(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", upstream, limit=2**22)
        request = Request("", "", 0, 0)

        def note_sent(data):
            nonlocal request
            if line := _REQUEST_LINE.match(data):
                now = time.monotonic()
                request = Request(line[1].decode(), line[2].decode(), now, now)
                requests.append(request)
            request.sent += len(data)

        def note_received(data):
            request.received += len(data)
            request.ended = time.monotonic() + one_way_seconds

        await asyncio.gather(
            forward(client_reader, server_writer, note_sent), forward(server_reader, client_writer, note_received)
        )

    loop.add_reader(pipe.fileno(), report)
    server = await asyncio.start_server(connect, sock=listener, backlog=1024, limit=2**22)
    await server.serve_forever()
