"""From a window of footage to its tracklets."""

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.encoders.descriptors import patches_of
from flobject_scale.media.framing import framed
from flobject_scale.media.pieces import Footage
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.tracks.tracklet import Path, Portrait, Tracklet
from flobject_scale.vision.boxes import overlaps
from flobject_scale.vision.tokens import unit

VERSION = 1  # raise it when the tracklets of some footage change


def follow(footage: Footage, analyzer: Analyzer) -> list[Tracklet]:
    """Return the tracklets of a window of one shot. They include things that stand still there."""
    background = np.median(footage.pictures, axis=0).astype(np.uint8)
    runs: list[list[tuple[int, np.ndarray, np.ndarray]]] = []
    for number, picture in enumerate(footage.pictures):
        figure = cv2.medianBlur((cv2.absdiff(picture, background).max(axis=2) > 30).view(np.uint8), 5)
        count, regions, statistics, _ = cv2.connectedComponentsWithStats(figure)
        for region in range(1, count):
            if statistics[region, 4] > figure.size / 1000:
                box = statistics[region, :4].astype(np.float32)
                fitting = [run for run in runs if run[-1][0] == number - 1 and overlaps(run[-1][1][None], box[None])]
                if not fitting:
                    runs.append([])
                (fitting or runs)[-1].append((number, box, regions == region))
    return [_tracklet(run, footage, analyzer) for run in runs if len(run) > 2]


def _tracklet(run: list[tuple[int, np.ndarray, np.ndarray]], footage: Footage, analyzer: Analyzer) -> Tracklet:
    numbers, boxes, masks = zip(*run, strict=True)
    number, box, mask = run[len(run) // 2]
    x, y, width, height = box.astype(int)
    window = np.s_[max(y - 8, 0) : y + height + 8, max(x - 8, 0) : x + width + 8]
    portrait = Portrait(footage.times[number], footage.pictures[number][window], mask[window])
    embedding = unit(patches_of(framed(portrait.picture, analyzer.settings)[0], analyzer.settings).mean(axis=(0, 1)))
    path = Path(footage.times[list(numbers)], np.array(boxes), 0.9, 1.0, embedding, np.ones(1, np.float32))
    return Tracklet(path, [rle.encode(np.asfortranarray(mask))["counts"].decode() for mask in masks], portrait)
