"""200,000 pairs beside 20,000; an index of a million vectors; and 20,000 clips in S3. Run again, it resumes."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from pathlib import Path

import faiss
import numpy as np
import psutil
import pyarrow as pa

from benchmarks import crops
from benchmarks.common import FLOBJECT, WORKER_OPTIONS, data, decoded, parser_of, sized, table
from flobject_scale import gist, open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media import jpeg
from flobject_scale.search.build import build, shard_rows
from flobject_scale.search.shard import Shard, put_shard
from flobject_scale.settings import Access, Index
from flobject_scale.store.folder import Folder, Outbox
from flobject_scale.vision.gist import scene_vectors
from tests.support import s3
from tests.support.films import scenery, shot, write_video

OUT, FILMS, SIZE = Path("scale-results"), sized((100, 1000), [3]), sized(128, 64)
VECTORS, CLIPS, KINDS = sized((1_000_000, 20_000, 200), (10_000, 12, 4))
STAGES = ("extract", "features", "index", "train")
EVERY_PAIR = [
    "extract.every=0.04",
    "train.every_pair=true",
    "train.max_pairs=0",
    "train.sweeps=30",
    "train.tolerance=0",
]


def watched(command):
    """CPU seconds and peak memory of a command's whole family, by stage. A stage ends with its line of progress."""
    run, ended = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True), []

    def listen():
        for line in run.stderr:
            print(line, end="", file=sys.stderr)
            ended.extend([line] * (", took " in line))

    threading.Thread(target=listen).start()
    seconds, peaks, spent = defaultdict(float), defaultdict(int), defaultdict(float)
    while run.poll() is None:
        stage, memory = STAGES[min(len(ended), len(STAGES) - 1)], 0
        for process in (run, *run.children(recursive=True)):
            with suppress(psutil.Error):
                now = sum(process.cpu_times()[:2])
                seconds[stage], spent[process] = seconds[stage] + now - spent[process], now
                memory += process.memory_full_info().pss
        peaks[stage] = max(peaks[stage], memory)
        time.sleep(1)
    assert run.returncode == 0
    return {stage: (round(seconds[stage]), round(peaks[stage] / 1e6)) for stage in STAGES}


def store_of(count, folder, size):
    """A store of that many films, and what each stage took. It is made once."""
    films, store, result = (
        crops.films(folder / "films", count, size),
        folder / f"store-{count}",
        folder / f"{count}.json",
    )
    if not result.exists():
        settings = [f"--set={setting}" for setting in (*EVERY_PAIR, f"extract.size={size}")]
        result.write_text(json.dumps(watched([FLOBJECT, "run", *films, "--store", store, *settings, *WORKER_OPTIONS])))
    return store, json.loads(result.read_text())


def pairs(folder, size):
    rows = []
    for count in FILMS:
        store, figures = store_of(count, folder, size)
        status = open_store(store).status()
        model = status.models["default"]
        rows.append(
            (
                status.pairs,
                model["pairs"] + model["held_out"],
                *("{} s, {} MB".format(*figures[s]) for s in STAGES),
                round(status.bytes / 1e6),
            )
        )
    table(["pairs", "trained on or held out", *STAGES, "store, MB"], rows)


def median_milliseconds(function, queries):
    times, answers = [], []
    for query in queries:
        started = time.process_time()
        answers.append(function(query))
        times.append(time.process_time() - started)
    return 1000 * float(np.median(times)), answers


def index(folder, count=VECTORS):
    vectors = np.concatenate([scene_vectors(part) for part in crops.gists(folder / "gists", count)])
    others = sorted(data("motion-masks/videos").glob("davis-*"))
    frames = (frame for video in others for frame in islice(decoded(video), 0, 48, 3))
    queries, exact = scene_vectors(np.array([gist(frame) for frame in frames])), faiss.IndexFlatL2(vectors.shape[1])
    exact.add(vectors)
    truth = exact.search(queries, 10)[1]
    rows = []
    for kind in ("ivf", "compact"):
        outbox, shards, size, started = Outbox(Folder(str(folder / kind), Access()), 0), {}, 0, time.process_time()
        for first in range(0, count, shard_rows(kind)):
            part = vectors[first : first + shard_rows(kind)]
            built = build(part, None, kind, Index().recall)
            files = put_shard(outbox, "gist", ("", ""), built, frames_of_films(len(part)), [])
            shards[first], size = Shard(outbox.folder, files), size + files.rows.size + files.vectors.size

        def nearest(query, shards=shards):
            found = ((first, shard.search(query, 10)) for first, shard in shards.items())
            return [
                n
                for _, n in sorted(
                    (d, first + n) for first, (ds, ns, _) in found for d, n in zip(ds, ns.to_pylist(), strict=True)
                )[:10]
            ]

        building = round(time.process_time() - started)
        ours, answers = median_milliseconds(nearest, queries)
        plain, _ = median_milliseconds(lambda query: exact.search(query[None], 10), queries[::10])
        recall = float(np.mean([np.isin(wanted, found) for wanted, found in zip(truth, answers, strict=True)]))
        rows.append(
            (
                kind,
                len(shards),
                "{probes} of {lists}".format(**built.notes),
                recall,
                ours,
                plain,
                plain / ours,
                size / count,
                building,
            )
        )
    table(
        [
            "type",
            "shards",
            "probes",
            "recall at 10",
            "ms",
            "exact, ms",
            "times faster",
            "bytes a vector",
            "built in, s",
        ],
        rows,
    )


def frames_of_films(count):
    """The rows of films of ten minutes each."""
    film, times = np.divmod(np.arange(count), 600)
    columns = dict.fromkeys(("time", "shot_start", "shot_end"), times.astype(float))
    columns |= {"frame_id": [f"{n:032x}-0" for n in film], "source": [f"s3://footage/2026/{n:06d}.mp4" for n in film]}
    return pa.table(
        columns | {"moving": times > 0, "shard": [f"frames/{n // 3:036d}" for n in film], "row": np.int32(times)}
    )


def many_clips(folder, count=CLIPS):
    kinds = [write_video(folder / "tiny.mp4", shot(seed, 2, 96, 64)).read_bytes() for seed in range(KINDS)]
    (folder / "query.jpg").write_bytes(jpeg.encode(scenery(7, 96, 64), 90))
    with s3.s3_server(folder) as client, s3.proxy(client.meta.endpoint_url) as relay:
        os.environ.update(s3.ENVIRONMENT, AWS_ENDPOINT_URL=client.meta.endpoint_url)
        with suppress(client.exceptions.BucketAlreadyOwnedByYou), ThreadPoolExecutor(4) as threads:
            client.create_bucket(Bucket="bench")
            list(
                threads.map(
                    lambda n: client.put_object(
                        Bucket="bench", Key=f"clips/{n // 1000}/{n}.mp4", Body=kinds[n % KINDS]
                    ),
                    range(count),
                )
            )
        store = ["--store", "s3://bench/store"]
        subprocess.run(
            [FLOBJECT, "run", "s3://bench/clips", *store, "--set=extract.size=64", *WORKER_OPTIONS], check=True
        )
        commands = {
            "run, with nothing new": ["run", "s3://bench/clips"],
            "status": ["status"],
            "search": ["search", folder / "query.jpg"],
        }
        rows = []
        for name, command in commands.items():
            relay.requests.clear()
            started = time.perf_counter()
            subprocess.run(
                [FLOBJECT, *command, *store],
                env=os.environ | {"AWS_ENDPOINT_URL": relay.url},
                check=True,
                capture_output=True,
            )
            rows.append((name, len(relay.requests), time.perf_counter() - started))
    table([f"{count:,} clips", "S3 requests", "seconds"], rows)


def main():
    parser = parser_of(__doc__, ["pairs", "index", "clips"])
    parser.add_argument("--out", type=Path, default=OUT)
    parser.add_argument(
        "--size", type=int, default=SIZE, help="the pairs' short side; the default 256 takes four times as long"
    )
    options = parser.parse_args()
    for part in options.parts:
        folder = options.out.resolve() / part
        if part == "index":
            with one_thread():
                index(folder)
        elif part == "pairs":
            pairs(folder, options.size)
        else:
            many_clips(folder)


if __name__ == "__main__":
    main()
