"""200,000 pairs beside 20,000, and 20,000 clips in S3. Run again, it resumes."""

import json
import os
import subprocess
import sys
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import crops
from benchmarks.common import FLOBJECT, WORKER_OPTIONS, parser_of, sized, table
from flobject_scale import open_store
from flobject_scale.media import jpeg
from tests.support import s3
from tests.support.films import scenery, shot, write_video

OUT, FILMS, SIZE = Path("scale-results"), sized((100, 1000), [3]), sized(128, 64)
VECTORS, CLIPS, KINDS = sized((1_000_000, 20_000, 200), (10_000, 12, 4))
STAGES = ("extract", "features", "index", "train")
EVERY_PAIR = [
    "extract.every=0.04",
    "train.every_pair=true",
    "features.set=classic",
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
            ended.extend([line] * (", took " in line and line.startswith(STAGES)))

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
                        Bucket="bench",
                        Key=f"clips/{n // 1000}/{n}.mp4",
                        Body=kinds[n % KINDS] + bytes(8) + n.to_bytes(4),
                    ),
                    range(count),
                )
            )
        store = ["--store", "s3://bench/store"]
        subprocess.run(
            [
                FLOBJECT,
                "run",
                "s3://bench/clips",
                *store,
                "--features=classic",
                "--set=extract.size=64",
                *WORKER_OPTIONS,
            ],
            check=True,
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
    parser = parser_of(__doc__, ["pairs", "clips"])
    parser.add_argument("--out", type=Path, default=OUT)
    parser.add_argument(
        "--size", type=int, default=SIZE, help="the pairs' short side; the default 256 takes four times as long"
    )
    options = parser.parse_args()
    for part in options.parts:
        folder = options.out.resolve() / part
        if part == "pairs":
            pairs(folder, options.size)
        else:
            many_clips(folder)


if __name__ == "__main__":
    main()
