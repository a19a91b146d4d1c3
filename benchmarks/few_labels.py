"""The shots of `motion-masks` that are listed for a class after five of its boxes have been imported.

Each draw takes photographs of one set in a random order until it has five boxes, and imports no other class.
"""

import json
import shutil
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.common import data, parser_of, remember_tokens, scratch, sized, table
from benchmarks.photographs import SETS
from flobject_scale import open_store

BOXES, DRAWS = 5, sized(3, 1)
# Model-labelled. The second list of each class has it only in the background, and counts for nothing either way.
TRUTH = {
    "car": (
        "highway traffic car-roundabout car-shadow drift-straight HighwayI HighwayII freeway",
        "scooter-black soapbox",
    ),
    "person": (
        "CAVIAR1 CaVignal HallAndMonitor HumanBody2 peds cyclists scooter-black bmx-trees horsejump-high parkour "
        "breakdance paragliding-launch soapbox",
        "",
    ),
    "dog": ("dog", ""),
    "bicycle": ("cyclists bmx-trees", ""),
    "horse": ("horsejump-high", ""),
}


def drawn(photographs, label, random):
    """A COCO data set with five boxes or so, or as many as there are."""
    images, annotations = [], []
    for number in random.permutation(len(photographs)).tolist():
        if len(annotations) < BOXES and (own := [box for name, box in photographs[number].objects if name == label]):
            images.append({"id": number, "file_name": photographs[number].path.name})
            annotations += [{"image_id": number, "category_id": 1, "bbox": box} for box in own]
    return {"images": images, "annotations": annotations, "categories": [{"id": 1, "name": label}]}


def listed(films, folder, photographs, label, random):
    dataset = drawn(photographs, label, random)
    if len(dataset["annotations"]) < sized(BOXES, 1):
        return None
    (folder / "few.json").write_text(json.dumps(dataset))
    shutil.rmtree(folder / "store", ignore_errors=True)
    store = open_store(shutil.copytree(films.folder.uri, folder / "store"), workers=0, quiet=True)
    store.import_labels(folder / "few.json", photographs[0].path.parent)
    store.annotate()
    return {Path(each["source"]).stem.partition("-")[2] for each in store.having(label) if each["time"] is not None}


def main():
    parser = parser_of(__doc__, SETS)
    parser.add_argument("--store", help="a store of the videos, to spare making one")
    options, random, rows, totals = parser.parse_args(), np.random.default_rng(0), [], Counter()
    with scratch() as folder, remember_tokens(folder / "tokens"):
        films = open_store(options.store or folder / "films", workers=0, quiet=True)
        films.run(videos := sorted(data("motion-masks/videos").iterdir()))
        for label, (true, doubtful) in ((label, map(set, map(str.split, lists))) for label, lists in TRUTH.items()):
            counts = Counter()
            for name in options.parts * DRAWS:
                if (found := listed(films, folder, SETS[name]()[0], label, random)) is not None:
                    counts.update(draws=1, right=len(found & true), listed=len(found - doubtful), true=len(true))
                    counts["all"] += len(videos) - len(doubtful)
            rows.append((label, counts))
            totals.update(counts)
    figures = [
        (label, c["draws"], c["right"] / max(c["listed"], 1), c["right"] / c["true"], c["true"] / c["all"])
        for label, c in (*rows, ("all", totals))
        if c["draws"]
    ]
    table(["class", "draws", "precision", "recall", "precision of listing everything"], figures)


if __name__ == "__main__":
    main()
