"""The clips of `motion`: their fills against the truth, and contact sheets of a random sample, to judge by eye."""

import json
import random
import subprocess
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import FLOBJECT, WORKERS, clips, data, decoded, parser_of, scratch, sized, table
from benchmarks.retrieval import lmo
from flobject_scale import open_store
from flobject_scale.encoders.descriptors import tokens_of
from flobject_scale.motion.clips.inpainting import inpainted
from flobject_scale.objects.embedding import masked_mean
from flobject_scale.settings import Settings
from flobject_scale.vision.picture import grey, resized, scaled

STRIP = 0.12  # of the width, by which an object moves
FILLS = {
    "the mean colour": lambda picture, hole: np.where(hole[..., None], picture[~hole].mean(axis=0), picture),
    "OpenCV, Telea": lambda picture, hole: cv2.inpaint(picture, hole.view(np.uint8), 3, cv2.INPAINT_TELEA),
    "OpenCV, Navier-Stokes": lambda picture, hole: cv2.inpaint(picture, hole.view(np.uint8), 3, cv2.INPAINT_NS),
    "ours": inpainted,
}
SAMPLES = {"move": 20, "insert": 40}  # most pictures have no room for another thing
PANEL = (345, 260)
CLIPS_A_SHEET = 4


def fill_scores(truth, hole, fill):
    """Of the strip that an object uncovers: the error, the sharpness against the truth's, and the tokens' cosine."""
    strip = hole & ~np.roll(hole, round(STRIP * hole.shape[1]), axis=1)
    filled = fill(np.where(hole[..., None], 0, truth), hole).astype(np.uint8)
    inner = cv2.erode(strip.view(np.uint8), np.ones((3, 3), np.uint8))
    detail = [cv2.mean(np.abs(cv2.Laplacian(grey(each), cv2.CV_32F)), inner)[0] for each in (filled, truth)]
    seen = np.where(strip[..., None], filled, truth)
    cosines = (tokens_of(seen, Settings()).patches() * tokens_of(truth, Settings()).patches()).sum(axis=2)
    return cv2.absdiff(filled, truth)[strip].mean(), *detail, masked_mean(strip, cosines)


def cut_scenes(split, count):
    """Yield outdoor scenes, each with a hole that has the shape of a real object."""
    masks = sorted(data("ecssd/masks").iterdir())
    for path, mask in zip(random.Random(0).sample(lmo(split), count), masks, strict=False):
        picture = cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)
        yield picture, resized(cv2.imread(str(mask), cv2.IMREAD_GRAYSCALE), *picture.shape[1::-1]) > 127


def fills(options):
    cases = list(cut_scenes("test", sized(100, 1)))
    rows = []
    for name, fill in FILLS.items():
        error, detail, true_detail, cosine = np.mean([fill_scores(*case, fill) for case in cases], axis=0)
        rows.append((name, f"{error:.1f}", float(detail / true_detail), float(cosine)))
    table(["fill", "mean error, levels", "detail, against the truth's", "cosine of tokens"], rows)


def panel(picture, caption=""):
    small = scaled(picture, min(np.divide(PANEL, picture.shape[1::-1])))
    padding = [(0, PANEL[1] + 3 - small.shape[0]), (0, PANEL[0] + 3 - small.shape[1]), (0, 0)]
    padded = np.pad(small, padding, constant_values=255)
    return cv2.putText(padded, caption, (4, 18), cv2.FONT_HERSHEY_SIMPLEX, 0.6, (255, 255, 0), 2)


def strip_of(result):
    """Four frames of a result's clip, or the picture alone if it has none."""
    name = Path(result["image"]).stem
    if not result["clip"]:
        blank = np.full((1, 1, 3), 255, np.uint8)
        return np.hstack([panel(cv2.imread(result["image"], cv2.IMREAD_COLOR_RGB), name), *[panel(blank)] * 3])
    frames = list(decoded(result["clip"]))
    first, *others = (frames[round(share * (len(frames) - 1))] for share in np.linspace(0, 1, 4))
    return np.hstack([panel(first, name), *map(panel, others)])


def sheets(options):
    photographs = sorted(data("annotations/voc100/JPEGImages").iterdir())
    drawn = random.Random(0).sample(photographs, len(photographs))[options.skip :]
    rows = []
    with scratch() as folder:
        store = options.store or tracked_store(folder / "store")
        for kind, count in SAMPLES.items():
            out = options.out / kind
            command = [FLOBJECT, "motion", *drawn[:count], "--store", store, "--out", out, "--clip", kind, "--json"]
            lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
            results = sorted(map(json.loads, lines), key=lambda result: not result["clip"])
            for start in range(0, len(results), CLIPS_A_SHEET):
                sheet = np.vstack(list(map(strip_of, results[start : start + CLIPS_A_SHEET])))
                cv2.imwrite(str(options.out / f"{kind}-{start // CLIPS_A_SHEET + 1}.png"), sheet[..., ::-1])
            rows += [(kind, Path(result["image"]).stem, result["clip_note"]) for result in results]
    table(["clip", "picture", "what it shows, or why there is none"], rows)


def tracked_store(uri):
    store = open_store(uri, settings=sized({}, {"extract.size": 96, "features.words": 20}), workers=WORKERS, quiet=True)
    tracked = [data(f"{name}/videos") for name in sized(("motion-masks", "davis-train", "msvd"), ("davis-train",))]
    store.run([*tracked, *sized(clips(), [])])
    store.track(tracked)
    return uri


def main():
    parts = {"fills": fills, "sheets": sheets}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--store", type=Path, help="a store to ask, in place of a new one")
    parser.add_argument("--out", type=Path, default=Path("clip-sheets"), help="for the clips and their sheets")
    parser.add_argument("--skip", type=int, default=sized(40, 0), help="pictures of the draw; 40 were used for tuning")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
