"""Search quality, and the time of a search from a cold start."""

import os
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import FLOBJECT, WORKERS, clips, data, decoded, scratch, sized, table
from flobject_scale import open_store
from flobject_scale.errors import BadInputError
from flobject_scale.media import jpeg
from flobject_scale.vision.picture import is_blank
from tests.support import s3
from tests.support.stores import QUICK


def opened(uri):
    return open_store(uri, features="classic", settings=sized({}, QUICK), workers=WORKERS)


def clip_frames(each, chosen_clips=None):
    """Frames at random times, with the clip that each is from."""
    random = np.random.default_rng(0)
    for clip in chosen_clips or clips():
        chosen = set(random.choice(sum(1 for _ in decoded(clip, width=16, height=16)), each, replace=False))
        yield from ((clip, picture) for number, picture in enumerate(decoded(clip)) if number in chosen)


def degraded(picture):
    return jpeg.encode(cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), quality=40)


def right_video_first(store, queries, **options):
    """A query that is refused counts as wrong."""
    right = []
    for clip, query in queries:
        try:
            right.append(store.search(query, k=1, **options)[0].source == str(clip))
        except BadInputError:
            right.append(False)
    return float(np.mean(right))


def lmo(split):
    return [data(f"siftflow-lmo/images/{name}.jpg") for name in data(f"siftflow-lmo/{split}.txt").read_text().split()]


def category(path):
    return Path(path).name.split("_")[0]


def category_precision(store, queries, k, **options):
    hits = [[category(hit.source) == category(query) for hit in store.search(query, k, **options)] for query in queries]
    return float(np.mean(hits))


def wall_seconds(*command):
    times = []
    for _ in range(sized(5, 1)):
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True)
        times.append(time.perf_counter() - started)
    return float(np.median(times))


def same_hits_on_s3(videos, queries, folder):
    """The share of queries whose ten hits are the same when both the clips and the store are in S3."""

    def hits(store, query):
        return [(Path(hit.source).name, hit.time, hit.start, hit.end, hit.score) for hit in store.search(query)]

    with s3.s3_server(folder) as client:
        os.environ.update(s3.ENVIRONMENT, AWS_ENDPOINT_URL=client.meta.endpoint_url)
        client.create_bucket(Bucket="bench")
        remote = opened("s3://bench/store")
        remote.run(s3.upload(client, data("clips"), "bench", "clips"))
        asked = [query for _, query in queries if not is_blank(jpeg.decode(query))]
        return float(np.mean([hits(remote, query) == hits(videos, query) for query in asked]))


def main():
    with scratch() as folder:
        videos, scenes = opened(folder / "clips"), opened(folder / "lmo")
        videos.run(data("clips"))
        scenes.run(lmo("train"))
        queries = [(clip, degraded(picture)) for clip, picture in clip_frames(sized(20, 1))]
        rows = [
            (f"right video first, {len(queries)} halved frames at JPEG quality 40", right_video_first(videos, queries)),
            ("the same hits from S3", same_hits_on_s3(videos, queries[::10], folder)),
            ("category precision at 10, siftflow-lmo", category_precision(scenes, lmo("test"), 10)),
        ]
        table(["what", "result"], rows)

        (folder / "query.jpg").write_bytes(queries[0][1])
        imports = wall_seconds(sys.executable, "-c", "import cv2, faiss, pyarrow.parquet, scipy.fft")
        commands = {"search": ("search", folder / "query.jpg", "--store", folder / "clips"), "--help": ("--help",)}
        times = {name: wall_seconds(FLOBJECT, *arguments) for name, arguments in commands.items()}
        header = ["command", "seconds", "against importing OpenCV, FAISS, pyarrow and scipy.fft"]
        table(header, [(name, seconds, seconds / imports) for name, seconds in times.items()])


if __name__ == "__main__":
    main()
