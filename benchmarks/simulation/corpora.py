"""Corpora that exist only as a listing, served as S3 would serve it, and real footage to calibrate with."""

import multiprocessing
import subprocess
import time
from bisect import bisect_left, bisect_right
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import av
import numpy as np

from benchmarks.common import clips, data
from benchmarks.latency import ROUND_TRIP_SECONDS
from tests.support.s3 import free_port

URI = "s3://footage/corpus"
_PREFIX = "corpus/"
_FILES_A_FOLDER = 5000
_PAGE = 1000
CLIP_SECONDS = 10


@dataclass(frozen=True)
class Corpus:
    """Videos of some lengths in seconds, whose sizes scatter around a bit rate."""

    name: str
    lengths: tuple[tuple[int, float], ...]  # how many videos there are of each
    bytes_a_second: float

    @cached_property
    def seconds(self):
        return np.repeat([seconds for _, seconds in self.lengths], [count for count, _ in self.lengths])

    @cached_property
    def sizes(self):
        scatter = np.random.default_rng(0).lognormal(-0.045, 0.3, len(self.seconds))  # its mean is 1
        return (self.seconds * self.bytes_a_second * scatter).astype(np.int64)

    @staticmethod
    def key_of(number):
        return f"{_PREFIX}{number // _FILES_A_FOLDER:04d}/video-{number:08d}.mp4"

    @staticmethod
    def number_of(uri):
        return int(uri[-12:-4])


@contextmanager
def listed(corpus):
    """Serve a corpus's listing on loopback, with the usual latency. Yields the server's address."""
    context = multiprocessing.get_context("spawn")
    port = free_port()
    is_listening = context.Event()
    server = context.Process(target=_serve_listing, args=(corpus, port, is_listening), daemon=True)
    server.start()
    try:
        is_listening.wait()
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.join()


def _serve_listing(corpus, port, is_listening):
    ThreadingHTTPServer.request_queue_size = 1024
    with ThreadingHTTPServer(("127.0.0.1", port), _Lister) as server:
        server.keys = [corpus.key_of(number) for number in range(len(corpus.sizes))]
        server.sizes = corpus.sizes.tolist()
        is_listening.set()
        server.serve_forever()


class _Lister(BaseHTTPRequestHandler):
    """Answers ListObjectsV2, and knows no object by HEAD."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self._answer(404, b"")

    def do_GET(self):
        query = dict(parse_qsl(urlsplit(self.path).query))
        keys = self.server.keys
        prefix = query.get("prefix", "")
        after = query.get("continuation-token") or query.get("start-after", "")
        start = max(bisect_left(keys, prefix), bisect_right(keys, after))
        end = bisect_left(keys, prefix + "\U0010ffff")
        stop = min(start + int(query.get("max-keys", _PAGE)), end)
        entries = "".join(
            f"<Contents><Key>{keys[number]}</Key><LastModified>2026-01-01T00:00:00.000Z</LastModified>"
            f"<ETag>&#34;{number:032x}&#34;</ETag><Size>{self.server.sizes[number]}</Size>"
            "<StorageClass>STANDARD</StorageClass></Contents>"
            for number in range(start, stop)
        )
        more = f"<NextContinuationToken>{keys[stop - 1]}</NextContinuationToken>" if stop < end else ""
        page = (
            '<?xml version="1.0" encoding="UTF-8"?><ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
            f"<Name>footage</Name><IsTruncated>{'true' if more else 'false'}</IsTruncated>{more}{entries}"
            "</ListBucketResult>"
        )
        self._answer(200, page.encode())

    def _answer(self, status, body):
        time.sleep(ROUND_TRIP_SECONDS)
        with suppress(ConnectionError):
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def real_footage(folder, clips_a_half, clip_seconds=CLIP_SECONDS):
    """Two folders of 720p H.264 from different real videos. Each has clips, and a film that joins them backwards."""
    spans = []
    for video in [*clips(), *sorted(data("motion-masks/videos").iterdir())]:
        with av.open(str(video)) as container:
            seconds = (container.duration or 0) / av.time_base
        spans += [(start, video) for start in range(0, int(seconds) - clip_seconds + 1, clip_seconds)]
    videos = list(dict.fromkeys(video for _, video in spans))
    halves = [folder / "calibration", folder / "validation"]
    for parity, half in enumerate(halves):
        if (half / "film.mp4").exists():
            continue
        half.mkdir(parents=True, exist_ok=True)
        chosen = sorted(span for span in spans if span[1] in videos[parity::2])[:clips_a_half]
        for number, (start, video) in enumerate(chosen):
            picture = ["-vf", "fps=25,scale=1280:720,setsar=1", "-pix_fmt", "yuv420p", "-an"]
            encoder = ["-c:v", "libx264", "-preset", "superfast", "-crf", "23"]
            _ffmpeg("-ss", start, "-t", clip_seconds, "-i", video, *picture, *encoder, half / f"{number:02d}.mp4")
        parts = folder / "parts.txt"
        parts.write_text("".join(f"file '{half.name}/{number:02d}.mp4'\n" for number in reversed(range(len(chosen)))))
        _ffmpeg("-f", "concat", "-i", parts, "-c", "copy", half / "film.mp4")
    return halves


def _ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)], check=True)
