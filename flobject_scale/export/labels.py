"""Write parses and detections as files."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from flobject_scale.errors import UsageError
from flobject_scale.labels.answers import ClassCount, Detected, Parse
from flobject_scale.media import jpeg
from flobject_scale.media.drawing import box_overlay, class_overlay
from flobject_scale.media.encode import encode_png
from flobject_scale.names import LIKELY_SCORE
from flobject_scale.store.folder import Folder


def protect_masks(folder: Folder, stems: Iterable[str]) -> None:
    """Raise if a parse would overwrite a user's class mask, which is a STEM.png with no STEM.confidence.png."""
    paths = set(folder.paths())
    for stem in stems:
        if f"{stem}.png" in paths and f"{stem}.confidence.png" not in paths:
            raise UsageError(f"a result would overwrite {folder.uri}/{stem}.png; give --out another folder")


def save_parse(folder: Folder, stem: str, picture: np.ndarray, parse: Parse) -> str:
    """Write STEM.png, in which "none of these" is white, STEM.confidence.png and STEM.overlay.jpg. Return the first."""
    depth = "u1" if max(parse.names) < 255 else "u2"  # the largest value is kept for "none of these"
    folder.write(f"{stem}.png", encode_png(parse.classes.astype(depth)))
    folder.write(f"{stem}.confidence.png", encode_png((255 * parse.confidence).round().astype("u1")))
    overlay = class_overlay(picture, parse.classes, parse.names)
    folder.write(f"{stem}.overlay.jpg", jpeg.encode(overlay, jpeg.OVERLAY_QUALITY))
    return f"{folder.uri}/{stem}.png"


def worth_showing(detections: list[Detected], min_score: float | None) -> list[Detected]:
    """Return the detections that score at least `min_score`, or by default the likely ones."""
    threshold = LIKELY_SCORE if min_score is None else min_score
    return [detection for detection in detections if detection.score >= threshold]


class DetectionWriter:
    """Writes STEM.boxes.jpg for each image, and at the end all detections in COCO's results format."""

    def __init__(self, folder: Folder, classes: Iterable[ClassCount]) -> None:
        self._folder = folder
        self._class_ids = {count.label: count.id for count in classes if count.id is not None}
        self._results: list[dict[str, Any]] = []

    def add(self, stem: str, picture: np.ndarray, detections: list[Detected], drawn: list[Detected]) -> None:
        """Write one image with the `drawn` detections' boxes on it, and keep all of its `detections` for `finish`."""
        boxes = [(f"{shown.label} {shown.score:.2f}", self._class_ids[shown.label], shown.box) for shown in drawn]
        self._folder.write(f"{stem}.boxes.jpg", jpeg.encode(box_overlay(picture, boxes), jpeg.OVERLAY_QUALITY))
        image_id = int(stem) if stem.isdecimal() else stem
        for detection in detections:
            ids = {"image_id": image_id, "category_id": self._class_ids[detection.label]}
            self._results.append(ids | {"bbox": detection.box, "score": detection.score})

    def finish(self) -> None:
        """Write coco-results.json."""
        self._folder.write("coco-results.json", json.dumps(self._results).encode())
