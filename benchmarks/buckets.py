"""What one driver waits for in S3 at 30 ms of latency, beside boto3 used plainly: listing, and many small requests.

`listing` uses MinIO, which is listed page by page. `million` uses a server that only answers listings, from a sorted
list in memory, and so starts at any key at no cost.
"""

import multiprocessing
import os
import sys
import time
from bisect import bisect_right
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, urlsplit

import boto3

from benchmarks.common import parser_of, scratch, sized, table
from benchmarks.latency import ROUND_TRIP_SECONDS, distant_bucket, round_trips
from flobject_scale.files.s3 import S3
from flobject_scale.settings import Access
from tests.support import s3

LAYOUTS = {"flat": lambda n: f"flat/clip{n:07d}.mp4", "tree": lambda n: f"tree/2026/{n // 300:04d}/{n:07d}.mp4"}
PAGE = 1000
OBJECT = (
    "<Contents><Key>{}</Key><LastModified>2026-01-01T00:00:00.000Z</LastModified>"
    "<ETag>&quot;9dd4e461268c8034f5c8564e155c67a6&quot;</ETag><Size>1</Size><StorageClass>STANDARD</StorageClass></Contents>"
)


def timed(function):
    """Its result, its seconds, and this process's CPU seconds."""
    started = time.monotonic()
    cpu_started = time.process_time()
    result = function()
    return result, time.monotonic() - started, time.process_time() - cpu_started


def compare_listings(layout, count_requests):
    """A table's row for one folder, listed page by page and by this package."""
    client = boto3.client("s3")
    storage = S3(Access())
    storage.is_folder("s3://bench/none")  # makes its client
    count_requests()
    pages = client.get_paginator("list_objects_v2").paginate(Bucket="bench", Prefix=f"{layout}/")
    keys, plain_seconds, plain_cpu = timed(lambda: [item["Key"] for page in pages for item in page.get("Contents", ())])
    plain_requests = count_requests()
    files, seconds, cpu = timed(lambda: list(storage.walk(f"s3://bench/{layout}")))
    assert [file.uri for file in files] == [f"s3://bench/{key}" for key in keys]
    figures = (plain_seconds, seconds, plain_seconds / seconds, plain_cpu, cpu, plain_requests, count_requests())
    return layout, len(keys), *figures


def listing_table(rows):
    table(["layout", "objects", "boto3, s", "s", "times as fast", "boto3, CPU s", "CPU s", "pages", "requests"], rows)


def listing(options):
    if not s3.HAS_MINIO:
        sys.exit("this needs `minio` on the PATH")
    with scratch() as folder, distant_bucket(folder) as bucket:
        bucket.client.put_object(Bucket="bench", Key="seed", Body=b"x")
        objects = folder / "data/bench"
        for key_of in LAYOUTS.values():
            for number in range(options.objects or sized(30_000, 5000)):
                # MinIO keeps a small object as one file, which has no name in it. Uploading takes far longer.
                (objects / key_of(number)).mkdir(parents=True)
                os.link(objects / "seed/xl.meta", objects / key_of(number) / "xl.meta")
        listing_table(compare_listings(layout, lambda: len(bucket.requests())) for layout in options.layouts)


class Listings(BaseHTTPRequestHandler):
    """Answers ListObjectsV2 from a sorted list of keys, after a round trip's wait."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        keys = self.server.keys
        with self.server.requests.get_lock():
            self.server.requests.value += 1
        start = bisect_right(keys, query.get("continuation-token") or query.get("start-after") or query["prefix"])
        end = bisect_right(keys, query["prefix"] + chr(sys.maxunicode))
        page = keys[start : min(start + PAGE, end)]
        more = f"<IsTruncated>{str(start + PAGE < end).lower()}</IsTruncated>"
        if start + PAGE < end:
            more += f"<NextContinuationToken>{page[-1]}</NextContinuationToken>"
        body = (
            '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/"><EncodingType>url</EncodingType>'
            f"{more}{''.join(map(OBJECT.format, page))}</ListBucketResult>"
        ).encode()
        time.sleep(ROUND_TRIP_SECONDS)
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def serve_listings(count, requests, ports):
    ThreadingHTTPServer.request_queue_size = 128
    with ThreadingHTTPServer(("127.0.0.1", 0), Listings) as server:
        server.keys = sorted(key_of(number) for key_of in LAYOUTS.values() for number in range(count))
        server.requests = requests
        ports.put(server.server_port)
        server.serve_forever()


@contextmanager
def listing_server(count):
    """Point this process at a server of listings. Yields a function that counts the requests since its last call."""
    context = multiprocessing.get_context("spawn")
    requests = context.Value("i")
    ports = context.Queue()
    server = context.Process(target=serve_listings, args=(count, requests, ports), daemon=True)
    server.start()

    def count_requests():
        count = requests.value
        requests.value = 0
        return count

    try:
        with mock.patch.dict(os.environ, s3.ENVIRONMENT, AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports.get()}"):
            yield count_requests
    finally:
        server.kill()
        server.join()


def million(options):
    with listing_server(options.objects or sized(10**6, 5000)) as count_requests:
        listing_table(compare_listings(layout, count_requests) for layout in options.layouts)


def small_requests(_):
    with scratch() as folder, distant_bucket(folder) as bucket:
        client = boto3.client("s3")
        storage = S3(Access())
        keys = [f"{number}/file" for number in range(sized(100, 4))]
        uris = [f"{bucket.uri}/{key}" for key in keys]
        steps = {
            "write, one by one": (
                client.put_object,
                {"Body": b"x"},
                lambda: [storage.write(uri, b"x") for uri in uris],
            ),
            "find": (client.head_object, {}, lambda: storage.find(uris)),
            "absent": (client.head_object, {}, lambda: storage.absent(uris)),
            "delete": (client.delete_object, {}, lambda: storage.delete_many(uris)),
        }
        storage.is_folder(uris[0])  # makes its client
        rows = []
        for name, (call, arguments, step) in steps.items():
            bucket.requests()
            _, seconds, _ = timed(step)
            requests = bucket.requests()
            _, plain_seconds, _ = timed(lambda: [call(Bucket="bench", Key=key, **arguments) for key in keys])  # noqa: B023
            rows.append((name, plain_seconds, seconds, plain_seconds / seconds, len(requests), round_trips(requests)))
    table([f"{len(keys)} files in as many folders", "boto3, s", "s", "times as fast", "requests", "in series"], rows)


PARTS = {"listing": listing, "million": million, "requests": small_requests}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--objects", type=int, help="in each listed folder")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
