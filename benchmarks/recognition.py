"""Presence, label transfer and detection on the standard splits of two data sets, and the time for one picture."""

import subprocess
import time
from itertools import product
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import FEATURE_SETS, FLOBJECT, WORKER_OPTIONS, cpu_seconds, data, parser_of, sized, table
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread

SETS, PARTS = ("siftflow-lmo", "camvid"), ("presence", "parse", "detect", "time")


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


def measure(name, features, parts, out):
    (train, test, things), store = sets(name), out / f"{name}-{features}"
    settings = ["--set=features.words=20", f"--features={features}", *WORKER_OPTIONS]
    settings += sized([], ["--set=extract.size=96"])
    subprocess.run([FLOBJECT, "import-labels", *train, "--store", store, *settings], check=True)
    own = {"presence": sized([], ["--least=1"]), "parse": ["--no-unaligned"] * (name == "camvid"), "detect": things}
    for part in parts:
        if part == "time":
            pictures = sorted(test[2].iterdir())[:: sized(20, 1)][: sized(8, 2)]
            table(["warm", "median seconds", "in Farneback flows"], timings(open_store(store), pictures))
        else:
            options = ["--store", store, *own[part], f"--out={store}-tables"]
            subprocess.run([FLOBJECT, "evaluate", part, *test, *options], check=True)


def main():
    parser = parser_of(__doc__, [*SETS, *PARTS])
    parser.add_argument("--out", type=Path, default=Path("recognition-results"), help="for the stores and the plots")
    parser.add_argument("--features", choices=FEATURE_SETS, help="by default both")
    options = parser.parse_args()
    names, parts = ([each for each in kind if each in options.parts] or kind for kind in (SETS, PARTS))
    for name, features in sized(product, zip)(names, [options.features] if options.features else FEATURE_SETS):
        print(f"\n# {name}, {features}", flush=True)
        measure(name, features, parts, options.out)


if __name__ == "__main__":
    main()
