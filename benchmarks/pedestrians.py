"""`detect` on true instance boxes: it learns from two sequences of `mot`, and is tested on the third."""

import json
import subprocess

import cv2
import numpy as np

from benchmarks.common import FEATURE_SETS, FLOBJECT, data, decoded, parser_of, scratch, sized, table
from flobject_scale.evaluation.track_measures import DISTRACTORS
from flobject_scale.feature_sets import FEATURE_SETS as BY_NAME

SEQUENCES = sized(("PETS09-S2L1", "TUD-Campus", "MOT16-11"), ("PETS09-S2L1",))
FRAMES = sized(30, 3)  # of each sequence, evenly spread
LEAST_VISIBLE = 0.25  # MOT16 also has boxes of people who are hidden


def people(name):
    """Each true box's frame, the box, and whether it counts."""
    for row in np.loadtxt(data(f"mot/{name}.gt.txt"), delimiter=","):
        if not name.startswith("MOT16"):
            yield int(row[0]), row[2:6], bool(row[6])
        elif row[7] == 1 or row[7] in DISTRACTORS:
            yield int(row[0]), row[2:6], bool(row[6]) and row[7] == 1 and row[8] >= LEAST_VISIBLE


def write_frames(name, folder):
    """Save some frames of a sequence, and return each one's file, size and boxes."""
    boxes = list(people(name))
    numbers = set(np.linspace(1, max(frame for frame, _, _ in boxes), FRAMES).astype(int).tolist())
    frames = []
    for number, picture in enumerate(decoded(data(f"mot/{name}.mp4")), 1):
        if number in numbers:
            file = f"{name}-{number}.jpg"
            cv2.imwrite(str(folder / file), picture[..., ::-1])
            own = [(box, counts) for frame, box, counts in boxes if frame == number]
            frames.append((file, picture.shape[1::-1], own))
    return frames


def write_coco(frames, path):
    """Write frames' boxes, cut to the picture. One that does not count is a crowd, and so neither right nor wrong."""
    images = []
    annotations = []
    for number, (file, size, boxes) in enumerate(frames):
        images.append({"id": number, "file_name": file, "width": size[0], "height": size[1]})
        for box, counts in boxes:
            near, far = np.clip([box[:2], box[:2] + box[2:]], 0, size)
            if (far - near > 1).all():
                fields = {"bbox": [*near, *(far - near)], "iscrowd": int(not counts)}
                annotations.append({"id": len(annotations), "image_id": number, "category_id": 1, **fields})
    categories = [{"id": 1, "name": "person"}]
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path


def average_precision(folder, train, test, features):
    """AP50 over all boxes, under the feature set's default context."""
    store = folder / f"{test.stem}-{features}"
    common = ["--images", folder / "images", "--store", store]
    # The tiny run has only PETS09, whose people are too small to start a detector at the usual size.
    options = [f"--features={features}", "--workers=0", *sized([], ["--set=extract.size=384"])]
    subprocess.run([FLOBJECT, "import-labels", train, *common, *options], check=True, capture_output=True)
    command = [FLOBJECT, "evaluate", "detect", test, *common, "--min-side=0", "--json"]
    results = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return results["rows"][0][BY_NAME[features].best_context]


def folds(folder, feature_sets):
    """Each sequence's name, and its AP50 with each feature set."""
    (folder / "images").mkdir()
    frames = {name: write_frames(name, folder / "images") for name in SEQUENCES}
    for name in SEQUENCES:
        others = [frame for other in SEQUENCES if other != name for frame in frames[other]]
        train = write_coco(others or frames[name], folder / "train.json")
        test = write_coco(frames[name], folder / f"{name}.json")
        yield name, *(average_precision(folder, train, test, features) for features in feature_sets)


def main():
    feature_sets = parser_of(__doc__, FEATURE_SETS).parse_args().parts
    with scratch() as folder:
        table(["AP50 on", *feature_sets], folds(folder, feature_sets))


if __name__ == "__main__":
    main()
