"""Search by text and by a box for the small things that fixed cameras show, before and after `track`.

What each video shows is model-labelled, from eight of its frames.
"""

import argparse
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import WORKERS, data, decoded, scratch, sized, table
from benchmarks.words import STRANGERS
from flobject_scale import open_store
from flobject_scale.vision.boxes import overlaps

ROADS = sized(
    {
        "motion-masks/videos/sbi-HighwayI.mp4": ["a car", "a white car", "a truck"],
        "motion-masks/videos/sbi-HighwayII.mp4": ["a car", "a white car", "a red car", "a truck"],
        "clips/traffic/uab-traffic.mp4": ["a car", "a white car", "a red car", "a yellow car", "a van"],
        "clips/traffic/intel-car-detection.mp4": ["a car", "a white car", "a red car"],
    },
    {"motion-masks/videos/ucsd-freeway.mp4": ["a car"]},
)
PEOPLE = sized(
    {
        "motion-masks/videos/sbi-HallAndMonitor.mp4": ["a person", "a man", "a man with a briefcase"],
        "motion-masks/videos/sbi-CAVIAR1.mp4": ["a person", "a man", "a woman in a black coat"],
        "clips/people/ozlu-pedestrians.mp4": ["a person", "a child with a backpack"],
    },
    {"motion-masks/videos/ucsd-cyclists.mp4": ["a person"]},
)
WITH_BOTH = "uab-traffic.mp4"  # someone walks beside its road
NEAR_MISSES = [
    "a dog",
    "a cat",
    "a horse",
    "a cow",
    "a bird",
    "a boat",
    "a train",
    "an airplane",
    "a tractor",
    "a tank",
]
ABSENT = [*NEAR_MISSES, *STRANGERS][: sized(None, 1)]
QUERY_FRAMES = sized((100, 150, 200, 250), (10,))
LEAST_SIDE = 12  # pixels, of a query's box
K = 10


def is_road(source):
    return any(source.endswith(name) for name in ROADS)


def true_boxes(video, frame):
    """The boxes of the regions of a frame's mask, largest first."""
    mask = cv2.imread(str(data(f"motion-masks/masks/{Path(video).stem}/{frame:05d}.png")), cv2.IMREAD_GRAYSCALE) == 255
    regions = cv2.connectedComponentsWithStats(mask.view(np.uint8))[2][1:]
    return regions[np.argsort(-regions[:, cv2.CC_STAT_AREA]), :4].astype(float)


def by_text(store):
    """The videos that are found for what they show, the hits in the wrong kind of video, and what is not there."""
    shown = {str(data(name)): texts for name, texts in (ROADS | PEOPLE).items()}
    found = []
    misplaced = []
    for text in sorted(set().union(*shown.values())):
        hits = store.search(text=text, k=1000)
        videos = [video for video, texts in shown.items() if text in texts]
        found += [any(hit.source == video for hit in hits) for video in videos]
        misplaced += [is_road(hit.source) != is_road(videos[0]) for hit in hits if WITH_BOTH not in hit.source]
    refused = [not store.search(text=text) for text in ABSENT]
    return [f"{sum(outcomes)} of {len(outcomes)}" for outcomes in (found, misplaced, refused)]


def by_box(store):
    """Search the other videos that have masks for a frame's largest thing. A right hit is on a thing of its kind."""
    videos = [str(data(name)) for name in ROADS | PEOPLE if name.startswith("motion-masks")]
    catalogue = store.reader.catalogue()

    def is_right(hit, video):
        boxes = true_boxes(hit.source, round(hit.time * catalogue.sources.get(hit.source_id).rate))
        return is_road(hit.source) == is_road(video) and overlaps(np.array([hit.box]), boxes).max(initial=0) >= 0.5

    answers = []
    for video in videos:
        for frame, picture in enumerate(islice(decoded(video), max(QUERY_FRAMES) + 1)):
            boxes = true_boxes(video, frame) if frame in QUERY_FRAMES else []
            if len(boxes) and boxes[0, 2:].max() >= LEAST_SIDE:
                hits = store.search(picture, box=boxes[0], k=K, sources=set(videos) - {video})
                answers.append([is_right(hit, video) for hit in hits])
    return f"{sum(any(answer[:1]) for answer in answers)} of {len(answers)}", float(np.mean(list(map(sum, answers))))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--store", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    with scratch() as folder:
        store = open_store(options.store or folder / "store", workers=WORKERS, quiet=True)
        store.run([data(name) for name in ROADS | PEOPLE])
        store.index("text")
        store.discover()
        rows = [("discover", *by_text(store), *by_box(store))]
        store.track()
        rows.append(("discover and track", *by_text(store), *by_box(store)))
    of_text = ["text: videos found", "hits in the wrong kind of video", "absent things with no hit"]
    table(["after", *of_text, "box: first hit right", f"right hits among {K}"], rows)


if __name__ == "__main__":
    main()
