"""Presence, label transfer and detection on the standard splits of two data sets, and the time for one picture."""

import argparse
import subprocess
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import FLOBJECT, cpu_seconds, data, table
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread


def sets(name):
    """The arguments that name its training and test sets, and the classes to detect."""
    root = data(name)
    if name == "siftflow-lmo":
        parts = (
            [root / "labels", "--images", root / "images", "--only", root / f"{split}.txt"]
            for split in ("train", "test")
        )
        things = ("car", "window", "door", "person")
    else:
        parts = ([root / f"{split}annot", "--images", root / split] for split in ("train", "test"))
        things = ("car", "pedestrian", "bicyclist")
    return *([*part, "--classes", root / "classes.txt"] for part in parts), [f"--label={thing}" for thing in things]


def timings(store, pictures):
    greys = [cv2.resize(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), (256, 256)) for path in pictures[:2]]
    with one_thread():
        farneback = cpu_seconds(lambda: cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 15, 3, 5, 1.2, 0), 20)
    for call in (store.parse, store.detect):
        times = []
        for picture in pictures:
            started = time.perf_counter()
            call(picture)
            times.append(time.perf_counter() - started)
        yield call.__name__, np.median(times[1:]), np.median(times[1:]) / farneback


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=["siftflow-lmo", "camvid"])
    parser.add_argument("parts", nargs="*", default=["presence", "parse", "detect", "time"])
    parser.add_argument("--out", type=Path, default=Path("recognition-results"), help="for the store and the plots")
    parser.add_argument("--features", choices=["classic", "learned"], default="classic")
    options = parser.parse_args()
    (train, test, things), store = sets(options.name), options.out / f"{options.name}-{options.features}"
    subprocess.run(
        [
            FLOBJECT,
            "import-labels",
            *train,
            "--store",
            store,
            "--set=features.words=20",
            "--features",
            options.features,
        ],
        check=True,
    )
    for part in options.parts:
        if part == "time":
            pictures = sorted(test[2].iterdir())[::20][:8]
            table(["warm", "median seconds", "in Farneback flows"], timings(open_store(store), pictures))
        else:
            more = [
                *{"detect": things, "parse": ["--no-unaligned"] * (options.name == "camvid")}.get(part, ()),
                "--out",
                f"{store}-tables",
            ]
            subprocess.run([FLOBJECT, "evaluate", part, *test, "--store", store, *more], check=True)


if __name__ == "__main__":
    main()
