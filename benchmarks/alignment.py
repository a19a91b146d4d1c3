"""`align`: accuracy on known motion, crops, keypoints and masks, and its speed and memory.

Its constants were chosen on the first five folders of `willow`, every second picture of `coco100`, `davis-train`,
crops of `ecssd`, and Middlebury.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from itertools import chain, cycle, islice, pairwise
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import cv2
import numpy as np
import psutil

from benchmarks.common import FEATURE_SETS, cpu_seconds, data, decoded, parser_of, scratch, sized, table
from flobject_scale import align, evaluate, sift_flow
from flobject_scale.alignment.affine import mapped, mirroring, shift, stretch
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders import descriptors
from flobject_scale.encoders.models.dinov2 import Dinov2
from flobject_scale.media.encode import encode_png
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized, scaled

ORIGINAL_ERRORS = {"RubberWhale": 0.34, "Hydrangea": 0.36, "Venus": 0.51, "Urban2": 1.21}  # of Liu's C++ release


def read(path):
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def scenes():
    return [read(path) for path in sorted(data("siftflow-lmo/images").glob("street_*"))[:2]]


def solver_speed():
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


def aligned(first, second, features):
    return align(np.ascontiguousarray(first), np.ascontiguousarray(second), features=features)


def middlebury():
    def rows():
        for name, original in ORIGINAL_ERRORS.items():
            folder = data("flow-gt/middlebury") / name
            truth = cv2.readOpticalFlow(str(next(folder.glob("*.flo"))))
            is_known = np.abs(truth).max(axis=2) < 1e9
            pair = list(map(read, sorted(folder.glob("*.png"))[:2]))
            flows = [aligned(*pair, features).flow for features in FEATURE_SETS]
            yield name, *(float(np.linalg.norm((flow - truth)[is_known], axis=1).mean()) for flow in flows), original

    table(["end-point error", *FEATURE_SETS, "the original's"], islice(rows(), sized(None, 1)))


def shifted(photograph, dx, dy):
    """Two 256 x 256 crops whose contents move by (dx, dy), where dx > 0 > dy, and the map between them."""
    top = (len(photograph) - 256 + dy) // 2
    left = (photograph.shape[1] - 256 + dx) // 2
    first, second = (photograph[y : y + 256, x : x + 256] for y, x in ((top, left), (top - dy, left - dx)))
    return first, second, shift(dx, dy)


def cropped(photograph, rows, columns, scale):
    """An enlarged crop, the photograph, and the map between them."""
    crop = photograph[rows, columns]
    enlarged = scaled(crop, scale)
    return enlarged, photograph, shift(columns.start, rows.start) @ stretch(enlarged.shape, crop.shape)


def swapped(first, second, view):
    return second, first, np.linalg.inv(view)


def mirrored(first, second, view):
    return first, second[:, ::-1], mirroring(second.shape[1]) @ view


PORTRAIT = slice(0, 300), slice(120, 290)
VIEWS = {
    "a shift of (20, -10)": lambda photograph: shifted(photograph, 20, -10),
    "a shift of (100, -50)": lambda photograph: shifted(photograph, 100, -50),
    "a portrait crop, enlarged 1.7 times": lambda photograph: cropped(photograph, *PORTRAIT, 1.7),
    "the same, the other way": lambda photograph: swapped(*cropped(photograph, *PORTRAIT, 1.7)),
    "a small crop, enlarged 3 times": lambda photograph: cropped(photograph, slice(90, 190), slice(120, 250), 3),
    "a mirrored crop": lambda photograph: mirrored(*cropped(photograph, slice(20, 280), slice(50, 350), 1)),
}


def exact_share(first, second, view, features):
    """Of the pixels that both pictures show, those whose match rounds to the true one at the coarser scale."""
    grid = pixel_grid(*first.shape[:2])
    truth = mapped(view, grid)
    is_shown = np.all((truth > -0.5) & (truth < np.array(second.shape[1::-1]) - 0.5), axis=2)
    errors = np.abs(grid + aligned(first, second, features).flow - truth).max(axis=2) / max(abs(view[0, 0]), 1)
    return np.mean(errors[is_shown] <= 0.5)


def photographs():
    pictures = map(read, sorted(data("annotations/voc100").rglob("*.jpg")))
    return [picture for picture in pictures if picture.shape[0] >= 306 and picture.shape[1] >= 356]


def views():
    pictures = photographs()[: sized(None, 1)]

    def cells(make, features):
        shares = np.array([exact_share(*make(picture), features) for picture in pictures])
        return f"{shares.mean():.3f}, {np.sum(shares >= 0.9)}"

    header = [f"mean share of exact pixels, and photographs of {len(pictures)} with 90%", *FEATURE_SETS]
    table(header, ((name, *(cells(make, features) for features in FEATURE_SETS)) for name, make in VIEWS.items()))


def keypoints():
    for features, mirror in (("learned", False), ("learned", True), ("classic", False)):
        options = {"features": features, "settings": {"align.mirror": mirror}, "pairs": sized(20, 1), "quiet": True}
        print(f"\n{features}, align.mirror={mirror}", evaluate.alignment(data("willow/keypoints.json"), **options))


def masks():
    """On the pictures of `coco100` that played no part in tuning."""
    images = sorted(json.loads(data("coco100/instances.json").read_text())["images"], key=lambda image: image["id"])
    with scratch() as folder:
        only = folder / "only.txt"
        only.write_text("\n".join(image["file_name"] for image in images[sized(slice(1, None, 2), slice(None))]))
        for features in FEATURE_SETS:
            options = {"only": only, "features": features, "pairs": sized(20, 1), "quiet": True}
            result = evaluate.alignment(
                data("coco100/instances.json"), images=data("coco100/images"), masks=True, **options
            )
            print(f"\n{features}", result)


def frames():
    """The IoU of the main object's mask, carried back by some frames in each DAVIS video of `motion-masks`."""
    scores = defaultdict(list)
    for video in sorted(data("motion-masks/videos").glob("davis-*")):
        pictures = list(islice(decoded(video), 31))
        truth = [cv2.imread(str(data("motion-masks/masks") / video.stem / f"{n:05d}.png"), 0) > 127 for n in range(31)]
        for gap in sized((5, 30), (5,)):
            guesses = [aligned(pictures[0], pictures[gap], features).mask(truth[gap]) for features in FEATURE_SETS]
            scores[gap].append([(mask & truth[0]).sum() / (mask | truth[0]).sum() for mask in (truth[gap], *guesses)])
    table(["frames apart", "unmoved", *FEATURE_SETS], ((gap, *np.mean(ious, axis=0)) for gap, ious in scores.items()))


def speed():
    """A warm `align` of arrays on one core, against the forward passes within it. No tokens are remembered."""
    in_model = []
    compute = Dinov2.tokens

    def timed(*arguments):
        started = time.process_time()
        tokens = compute(*arguments)
        in_model.append(time.process_time() - started)
        return tokens

    def row(name, pairs):
        in_model.clear()
        seconds = 0
        for pair in pairs:
            descriptors._remembered.cache_clear()
            seconds += cpu_seconds(lambda pair=pair: aligned(*pair, "learned"))
        return name, 1000 * seconds / len(pairs), len(in_model) / len(pairs), seconds / sum(in_model)

    things = list(map(read, sorted(data("willow").glob("*/*.jpg"))))[: sized(None, 2)]
    pictures = photographs()[: sized(20, 2)]
    video = list(islice(decoded(data("clips/movies/bigbuckbunny.mp4")), sized(60, 7)))
    cases = {
        "two things of a kind, 300 px": list(zip(things[::5], things[1::5], strict=True)),
        "two photographs, 500 px": list(pairwise(pictures)),
        "two views, 256 px": [shifted(picture, 20, -10)[:2] for picture in pictures],
        "two frames, 640 x 360": list(pairwise(scaled(frame, 0.5) for frame in video[::6])),
        "two frames, 1280 x 720": list(pairwise(video[::6])),
    }
    aligned(video[0], video[1], "learned")
    with mock.patch.object(Dinov2, "tokens", timed):
        table(["pair", "ms", "forward passes", "times those passes"], (row(*case) for case in cases.items()))
    table(["classic 256 x 256 pair, ms", "Farneback, ms", "ratio", "peak MB"], solver_speed())


def warps():
    """Draw twenty random pairs of `voc100` whose largest objects are of one class, as warps.png: A, B and B warped."""
    by_class = defaultdict(list)
    for path in sorted(data("annotations/voc100/Annotations").glob("*.xml")):
        largest = max(ElementTree.parse(path).iterfind("object"), key=box_area)
        by_class[largest.findtext("name")].append(next(data("annotations/voc100").rglob(f"{path.stem}.jpg")))
    random = np.random.default_rng(0)
    classes = [paths for paths in by_class.values() if len(paths) > 1] or [list(chain(*by_class.values()))]
    strips = []
    for paths in islice(cycle(classes), sized(20, 2)):
        first, second = (read(paths[number]) for number in random.permutation(len(paths))[:2])
        panels = (first, second, aligned(first, second, "learned").picture(second))
        strips.append(np.hstack([resized(panel, 280, 200) for panel in panels]))
    Path("warps.png").write_bytes(encode_png(np.hstack([np.vstack(strips[::2]), np.vstack(strips[1::2])])))


def box_area(thing):
    left, top, right, bottom = (float(thing.findtext(f"bndbox/{side}")) for side in ("xmin", "ymin", "xmax", "ymax"))
    return (right - left) * (bottom - top)


if __name__ == "__main__":
    with one_thread():
        if sys.argv[1:] == ["memory"]:
            print(peak_growth())
        else:
            parts = {part.__name__: part for part in (middlebury, views, keypoints, masks, frames, speed, warps)}
            for name in parser_of(__doc__, parts).parse_args().parts:
                parts[name]()
