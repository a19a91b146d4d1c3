"""A small part of each data set, laid out like the whole."""

import json
import random
import shutil
from itertools import islice

from benchmarks.common import decoded
from tests.support.films import write_video

# The first few files that match.
FILES = {
    "annotations/voc100/**/*.jpg": 3,
    "annotations/voc100/Annotations/*": 3,
    "annotations/voc100/coco/instances_default.json": 1,
    "awkward/rotation-*": 2,
    "awkward/dolbyvision-*": 1,
    "camvid/classes.txt": 1,
    "camvid/train/*": 8,
    "camvid/trainannot/*": 8,
    "camvid/test/Seq05VD*": 2,
    "camvid/testannot/Seq05VD*": 2,
    "camvid/val/*": 40,
    "clips/movies/bigbuckbunny.mp4": 1,
    "clips/movies/bikes.mp4": 1,
    "clips/other/realshort.mp4": 1,
    "clips/people/carphone.mp4": 1,
    "clips/people/lrs-*": 2,
    "clips/people/mmaction-basketball.mp4": 1,
    "clips/traffic/udacity-test_video.mp4": 1,
    "coco100/**/*.jpg": 3,
    "coco100/*.json": 2,
    "davis-train/videos/bear.mp4": 1,
    "motion-masks/index.csv": 1,
    "motion-masks/videos/davis-b*": 1,
    "motion-masks/videos/ucsd-*": 3,
    "msvd/videos/6J*": 1,
    "siftflow-lmo/classes.txt": 1,
}
# A sample of the lines below the first, which may be a header.
LISTS = {
    "caltech-cars/labels.csv": 24,
    "presence/cars-video/labels.csv": 40,
    "presence/people-video/labels.csv": 40,
    "siftflow-lmo/test.txt": 1,
    "siftflow-lmo/train.txt": 11,
}
# Linked whole, as lists or names choose from them.
FOLDERS = [
    "caltech-cars/*/",
    "copies/",
    "davis-train/masks/",
    "ecssd/",
    "flow-gt/",
    "motion-masks/masks/",
    "presence/*-video/*/",
    "siftflow-lmo/*/",
    "willow/",
]
# Only its first frames, and the lines about them.
SEQUENCE = "mot/PETS09-S2L1"
OPENING_FRAMES = 20


def make_tiny_data(whole, folder):
    def place(path):
        target = folder / path.relative_to(whole)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    for pattern, count in FILES.items():
        for path in sorted(whole.glob(pattern))[:count]:
            shutil.copyfile(path, place(path))
    for name, count in LISTS.items():
        first, *lines = (whole / name).read_text().splitlines()
        place(whole / name).write_text("\n".join([first, *random.Random(0).sample(lines, count), ""]))
    for pattern in FOLDERS:
        for path in whole.glob(pattern):
            place(path).symlink_to(path)
    sequence = whole / f"{SEQUENCE}.mp4"
    write_video(place(sequence), islice(decoded(sequence), OPENING_FRAMES))
    for path in whole.glob(f"{SEQUENCE}.*.txt"):
        lines = path.read_text().splitlines(keepends=True)
        place(path).write_text("".join(line for line in lines if int(line.split(",")[0]) <= OPENING_FRAMES))
    cuts = json.loads((whole / "clips/shot_cuts.json").read_text())["cuts"]
    kept = {name: cuts[name] for name in cuts if (folder / "clips" / name).exists()}
    (folder / "clips/shot_cuts.json").write_text(json.dumps({"cuts": kept}))
