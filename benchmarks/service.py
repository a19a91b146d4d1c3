"""The HTTP service: one client, refusals, and 64 clients with pictures, texts and reranks while a run adds videos."""

import argparse
import os
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import requests

from benchmarks.common import FLOBJECT, WORKER_OPTIONS, data, scratch, sized, table
from benchmarks.retrieval import clip_frames
from flobject_scale import open_store
from flobject_scale.media import jpeg
from flobject_scale.names import SHORTLIST
from flobject_scale.vision.picture import is_blank, scaled
from tests.support.films import write_video
from tests.support.serving import served

CLIENTS, SECONDS = sized(64, 3), sized(60, 3)
SHARES = {"picture": 0.5, "text": 0.4, "rerank": 0.1}
THINGS = ("a rabbit", "people walking", "a car", "a face", "a tree", "a bottle", "a street", "a cartoon")
TEXTS = [f"{thing} {setting}" for thing in THINGS for setting in ("by day", "at night", "close up", "far away")]


def timed(request, *arguments, **options):
    started = time.perf_counter()
    response = request(*arguments, **options)
    return time.perf_counter() - started, response


def asked(session, url, kind, query, k=10):
    if kind == "text":
        return timed(session.get, f"{url}/api/search", params={"text": query, "min_score": 0, "k": k})
    return timed(session.post, f"{url}/api/search", params={"rerank": kind == "rerank", "k": k}, files={"file": query})


def one_client(url, store, pictures):
    session = requests.Session()
    direct = np.median([timed(store.search, picture)[0] for picture in pictures])
    served = np.median([asked(session, url, "picture", picture)[0] for picture in pictures])
    yield store.status().frames, 1000 * served, 1000 * direct, served / direct


def refusals(url, picture, folder):
    write_video(folder / "long.mp4", [np.full((32, 32, 3), n % 256, np.uint8) for n in range(4000)])
    long = (folder / "long.mp4").read_bytes()
    uploads = {
        "oversized picture": ("search", bytes(40 * 10**6)),
        "truncated picture": ("search", picture[: len(picture) // 2]),
        "no picture": ("search", b"text" * 10**6),
        "oversized clip": ("match", bytes(40 * 10**6)),
        "overlong clip": ("match", long),
        "broken clip": ("match", long[:40] + np.random.default_rng(0).bytes(10**6)),
    }
    for name, (route, body) in uploads.items():
        seconds, response = timed(requests.post, f"{url}/api/{route}", files={"file": body})
        yield name, response.status_code, round(1000 * seconds)
    for name, text in (("empty text", " "), ("overlong text", "a dog " * 100), ("30 kB of text", "word" * 7500)):
        seconds, response = asked(requests, url, "text", text)
        yield name, response.status_code, round(1000 * seconds)


def is_right(kind, hits, before):
    """Tell whether the hits in old videos are those from before. New ones can push some off a rerank's shortlist."""
    if kind == "rerank":
        return hits == [key for key in before if key in hits]
    return hits == before[: len(hits)]


def many_clients(server, store, pictures):
    frames, old = store.status().frames, {shot.source for shot in store.shots()}
    queries = {"picture": pictures, "rerank": pictures, "text": TEXTS}
    right = {  # from the idle server
        kind: [asked(requests, server.url, kind, each, k=SHORTLIST)[1].json()["hits"] for each in own]
        for kind, own in queries.items()
    }
    videos = sorted(data("motion-masks/videos").glob("davis-b*"))
    run = subprocess.Popen(
        [FLOBJECT, "run", *videos, "--store", store.folder.uri, *WORKER_OPTIONS], stdout=subprocess.DEVNULL
    )
    end, times, outcomes = time.monotonic() + SECONDS, defaultdict(list), defaultdict(list)

    def client(seed):
        random, session = np.random.default_rng(seed), requests.Session()
        while time.monotonic() < end:
            kind = random.choice(list(SHARES), p=list(SHARES.values()))
            number = random.integers(len(queries[kind]))
            seconds, response = asked(session, server.url, kind, queries[kind][number])
            hits = [hit["frame_id"] for hit in response.json().get("hits", ()) if hit["source"] in old]
            is_wrong = response.ok and not (hits and is_right(kind, hits, [h["frame_id"] for h in right[kind][number]]))
            outcomes[kind].append("wrong" if is_wrong else response.status_code)
            times[kind].append(seconds)

    memory = []
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, seed) for seed in range(CLIENTS)]
        for _ in range(6):
            time.sleep(SECONDS / 6)
            memory.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
        added = store.status().frames - frames
    assert [each.result() for each in clients] == [None] * CLIENTS
    assert run.wait() == 0
    rows = [(kind, dict(Counter(outcomes[kind])), *np.quantile(times[kind], (0.5, 0.95))) for kind in times]
    table(["question", "answers", "median seconds", "95th percentile"], rows)
    table(["the server's MB, every 10 s", "frames added meanwhile"], [(memory, added)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="one with an index by text; by default, a new one of `clips`")
    given = parser.parse_args().store
    frames = (scaled(picture, 480 / len(picture)) for _, picture in clip_frames(1))
    pictures = [jpeg.encode(picture, 85) for picture in frames if not is_blank(picture)]
    with scratch() as folder:
        if given:
            shutil.copytree(given, folder / "store", copy_function=os.link)
        else:
            command = [FLOBJECT, "run", data("clips"), "--by=text", "--store", folder / "store", *WORKER_OPTIONS]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        store = open_store(folder / "store", quiet=True)
        with served(store.folder.uri) as server:
            table(["frames", "median ms over HTTP", "in Python", "ratio"], one_client(server.url, store, pictures))
            table(["request", "status", "ms"], refusals(server.url, pictures[0], folder))
            many_clients(server, store, pictures)


if __name__ == "__main__":
    main()
