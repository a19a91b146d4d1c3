"""SIFT Flow's speed against Farneback's flow, its memory, and its accuracy on known motion."""

import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import psutil

from benchmarks.common import cpu_seconds, data, table
from flobject_scale import sift_flow
from flobject_scale.cluster.pool import one_thread

ORIGINAL_ERRORS = {"RubberWhale": 0.34, "Hydrangea": 0.36, "Venus": 0.51, "Urban2": 1.21}  # of Liu's C++ release


def read(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def scenes():
    return [read(path) for path in sorted(data("siftflow-lmo/images").glob("street_*"))[:2]]


def speed():
    pair = scenes()
    greys = [cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY) for picture in pair]
    sift_flow(*pair)
    ours = cpu_seconds(lambda: sift_flow(*pair), 30)
    farneback = cpu_seconds(lambda: cv2.calcOpticalFlowFarneback(*greys, None, 0.5, 3, 15, 3, 5, 1.2, 0), 30)
    peak = float(subprocess.check_output([sys.executable, "-m", "benchmarks.alignment", "memory"]))
    yield 1000 * ours, 1000 * farneback, ours / farneback, peak


def peak_growth():
    """In MB, in a fresh process whose kernels are loaded."""
    pair = scenes()
    sift_flow(*(picture[:48, :48] for picture in pair))
    before = psutil.Process().memory_info().rss
    Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
    sift_flow(*pair)
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return (int(peak.split()[1]) * 1024 - before) / 1e6


def middlebury():
    for name, original in ORIGINAL_ERRORS.items():
        folder = data("flow-gt/middlebury") / name
        truth = cv2.readOpticalFlow(str(next(folder.glob("*.flo"))))
        flow = sift_flow(*map(read, sorted(folder.glob("*.png"))[:2])).flow
        yield name, float(np.linalg.norm((flow - truth)[np.abs(truth).max(axis=2) < 1e9], axis=1).mean()), original


def exact_share(photograph, dx, dy):
    """Of the pixels that stay in view when a 256 x 256 crop's contents move by (dx, dy), where dx > 0 > dy."""
    top, left = (len(photograph) - 256 + dy) // 2, (photograph.shape[1] - 256 + dx) // 2
    first, second = (photograph[y : y + 256, x : x + 256] for y, x in ((top, left), (top - dy, left - dx)))
    return np.all(sift_flow(first, second).flow[-dy:, :-dx] == (dx, dy), axis=2).mean()


def shifts(photographs):
    for shift in ((20, -10), (60, -40), (100, -50)):
        shares = [exact_share(photograph, *shift) for photograph in photographs]
        yield shift, len(shares), float(np.mean(shares)), float(np.min(shares)), sum(share >= 0.9 for share in shares)


def photographs():
    pictures = map(read, sorted(data("annotations/voc100").rglob("*.jpg")))
    return [picture for picture in pictures if picture.shape[0] >= 306 and picture.shape[1] >= 356]


if __name__ == "__main__":
    with one_thread():
        if sys.argv[1:] == ["memory"]:
            print(peak_growth())
        else:
            table(["256 x 256 pair, ms", "Farneback, ms", "ratio", "peak MB"], speed())
            table(["pair", "end-point error", "the original's"], middlebury())
            table(["shift", "photographs", "mean share exact", "least", "with 90% or more"], shifts(photographs()))
