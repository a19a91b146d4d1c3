"""The HTTP service on the large store of `benchmarks.scale pairs`: one client, and then 16 while a run adds videos."""

import argparse
import os
import shutil
import subprocess
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import requests

from benchmarks import scale
from benchmarks.common import FLOBJECT, WORKER_OPTIONS, data, scratch, sized, table
from benchmarks.retrieval import clip_frames
from flobject_scale import open_store
from flobject_scale.media import jpeg
from flobject_scale.vision.picture import is_blank, scaled
from tests.support.serving import served

CLIENTS, SECONDS, RERANKED_SHARE = sized(16, 2), sized(60, 2), 0.1


def timed(client, url, image, **parameters):
    started = time.perf_counter()
    response = client.post(url, params=parameters, files={"image": image})
    return time.perf_counter() - started, response


def one_client(url, store, queries):
    client, direct = requests.Session(), []
    for query in queries:
        started = time.perf_counter()
        store.search(query)
        direct.append(time.perf_counter() - started)
    times = [timed(client, f"{url}/api/search", query)[0] for query in queries * 3]
    yield (
        store.status().frames,
        1000 * np.median(times),
        1000 * np.median(direct[1:]),
        np.median(times) / np.median(direct[1:]),
    )


def refusals(url, whole):
    for name, image in (
        ("oversized", bytes(40 * 10**6)),
        ("truncated", whole[: len(whole) // 2]),
        ("no image", b"text" * 10**6),
    ):
        seconds, response = timed(requests, f"{url}/api/search", image)
        yield name, response.status_code, round(1000 * seconds)


def many_clients(server, store, queries):
    """The new videos are of other scenes. An answer is wrong if its other hits are not those from before."""
    before, old = store.status().frames, "/films/"
    right = {
        rerank: [[hit.frame_id for hit in store.search(q, rerank=rerank)] for q in queries] for rerank in (False, True)
    }
    run = subprocess.Popen(
        [
            FLOBJECT,
            "run",
            *sorted(data("motion-masks/videos").glob("davis-b*")),
            "--store",
            store.folder.uri,
            *WORKER_OPTIONS,
        ],
        stdout=subprocess.DEVNULL,
    )
    end, times, outcomes = time.monotonic() + SECONDS, [], Counter()

    def client(seed):
        random, session = np.random.default_rng(seed), requests.Session()
        while time.monotonic() < end:
            number, rerank = random.integers(len(queries)), random.random() < RERANKED_SHARE
            seconds, response = timed(session, f"{server.url}/api/search", queries[number], rerank=rerank)
            hits = [hit["frame_id"] for hit in response.json().get("hits", ()) if old in hit["source"]]
            is_wrong = response.ok and not (hits and hits == right[rerank][number][: len(hits)])
            outcomes["wrong" if is_wrong else f"{'rerank' if rerank else 'search'} {response.status_code}"] += 1
            times.extend([] if rerank else [seconds])

    memory = []
    with ThreadPoolExecutor(CLIENTS) as threads:
        clients = [threads.submit(client, seed) for seed in range(CLIENTS)]
        for _ in range(6):
            time.sleep(SECONDS / 6)
            memory.append(round(psutil.Process(server.pid).memory_info().rss / 1e6))
    assert [each.result() for each in clients] == [None] * CLIENTS
    added = store.status().frames - before
    assert run.wait() == 0
    yield dict(outcomes), *(round(1000 * np.quantile(times, share)) for share in (0.5, 0.95)), memory, added


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help="by default that of `benchmarks.scale pairs`, made if it is missing")
    large = parser.parse_args().store or scale.store_of(scale.FILMS[-1], scale.OUT.resolve() / "pairs", scale.SIZE)[0]
    pictures = (scaled(picture, 480 / len(picture)) for _, picture in clip_frames(1))
    queries = [jpeg.encode(picture, 85) for picture in pictures if not is_blank(picture)]
    with scratch() as folder:
        store = open_store(shutil.copytree(large, folder / "store", copy_function=os.link), quiet=True)
        with served(store.folder.uri) as server:
            table(["frames", "median ms over HTTP", "in Python", "ratio"], one_client(server.url, store, queries))
            table(["upload", "status", "ms"], refusals(server.url, queries[0]))
            table(
                ["answers", "search, median ms", "95th percentile", "MB, every 10 s", "frames added meanwhile"],
                many_clients(server, store, queries),
            )


if __name__ == "__main__":
    main()
