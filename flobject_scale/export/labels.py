"""Parses and detections as files."""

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
    """Refuse a folder in which a parse would replace a true class mask, which has no confidence map beside it."""
    there = set(folder.paths())
    for stem in stems:
        if f"{stem}.png" in there and f"{stem}.confidence.png" not in there:
            raise UsageError(f"a result would overwrite {folder.uri}/{stem}.png; give --out another folder")


def save_parse(folder: Folder, stem: str, picture: np.ndarray, parse: Parse) -> str:
    """Write STEM.png, in which "none of these" is white, STEM.confidence.png and STEM.overlay.jpg. Return the first."""
    folder.write(f"{stem}.png", encode_png(parse.classes.astype("u1" if max(parse.names) < 255 else "u2")))
    folder.write(f"{stem}.confidence.png", encode_png((255 * parse.confidence).round().astype("u1")))
    overlay = class_overlay(picture, parse.classes, parse.names)
    folder.write(f"{stem}.overlay.jpg", jpeg.encode(overlay, jpeg.OVERLAY_QUALITY))
    return f"{folder.uri}/{stem}.png"


def worth_showing(found: list[Detected], min_score: float | None) -> list[Detected]:
    """Return the detections from `min_score` up, by default the likely ones."""
    return [each for each in found if each.score >= (LIKELY_SCORE if min_score is None else min_score)]


class DetectionWriter:
    """Writes STEM.boxes.jpg for each image, and at the end all detections in COCO's results format."""

    def __init__(self, folder: Folder, classes: Iterable[ClassCount]) -> None:
        self._folder, self._ids = folder, {each.label: each.id for each in classes if each.id is not None}
        self._results: list[dict[str, Any]] = []

    def add(self, stem: str, picture: np.ndarray, found: list[Detected], drawn: list[Detected]) -> None:
        boxes = [(f"{each.label} {each.score:.2f}", self._ids[each.label], each.box) for each in drawn]
        self._folder.write(f"{stem}.boxes.jpg", jpeg.encode(box_overlay(picture, boxes), jpeg.OVERLAY_QUALITY))
        image_id = int(stem) if stem.isdecimal() else stem
        self._results += [
            {"image_id": image_id, "category_id": self._ids[each.label], "bbox": each.box, "score": each.score}
            for each in found
        ]

    def finish(self) -> None:
        self._folder.write("coco-results.json", json.dumps(self._results).encode())
