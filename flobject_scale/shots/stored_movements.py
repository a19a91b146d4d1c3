"""The movements of stored frames: as extraction recorded them, or else as far as the frames themselves show them."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import pyarrow.compute as pc

from flobject_scale.media.movements import Movement, movements_in, region_boxes
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.store.shown_size import shown_size
from flobject_scale.vision import CELL
from flobject_scale.vision.picture import Box

Frame = dict[str, Any]  # a row of the frames table

RECORDED_COLUMNS = ("frame_id", "shot_start", "movements")
GUESSING_COLUMNS = ("time", "shot_end", "width", "height", "crop", "moving", "image", "motion")

_FIRST_RECORDING_EXTRACTOR = 5
_LEAST_REGION = 6  # cells of flow


def has_movements(source: Source) -> bool:
    """Tell whether all of a video's movements were recorded. The key-frame pass and older releases record none."""
    return source.extractor >= _FIRST_RECORDING_EXTRACTOR and not source.key_frames_only


def count_without_movements(catalogue: Catalogue, patterns: Sequence[str]) -> tuple[int, int]:
    """Return how many videos have only key frames, and how many others are from a release that recorded nothing.

    With any `patterns`, only the sources that those mean are counted.
    """
    if patterns:
        videos = [source for source in catalogue.chosen_sources(patterns) if source.kind == "video" and source.frames]
        key_frames = sum(video.key_frames_only for video in videos)
        return key_frames, sum(not has_movements(video) for video in videos) - key_frames
    older = 0
    if any(catalogue.sources.total(f"extractor {version}") for version in range(1, _FIRST_RECORDING_EXTRACTOR)):
        is_older = (pc.field("extractor") < _FIRST_RECORDING_EXTRACTOR) & ~pc.field("key_frames_only")
        older = len(catalogue.sources.where(is_older & (pc.field("kind") == "video") & (pc.field("frames") > 0)))
    return catalogue.sources.total("approximate"), older


def movements_of(frames: list[Frame], source: Source) -> list[Movement]:
    """Return the movements in one part of a shot, from its frames in order.

    They need the `RECORDED_COLUMNS`, and also the `GUESSING_COLUMNS` unless the source `has_movements`.
    """
    if frames[0].get("movements") is None:
        return _guessed_movements(frames, source)
    return [Movement(**movement) for frame in frames for movement in frame["movements"]]


def _guessed_movements(frames: list[Frame], source: Source) -> list[Movement]:
    """Compare the frames with each other, and add what their flow shows. Each stands for the time nearest to it."""
    from flobject_scale.vision.activity import activity_in, small_size, smoothed  # it loads numba

    first = frames[0]
    times = np.array([frame["time"] for frame in frames])
    bounds = [first["shot_start"], *((times[:-1] + times[1:]) / 2).round(6).tolist(), first["shot_end"]]
    size = small_size(first["width"], first["height"])
    lumas = (cv2.imdecode(np.frombuffer(frame["image"], np.uint8), cv2.IMREAD_REDUCED_GRAYSCALE_2) for frame in frames)
    pictures = [smoothed(cv2.resize(luma, size, interpolation=cv2.INTER_AREA)) for luma in lumas]
    activity = activity_in(pictures, max((bounds[-1] - bounds[0]) / len(frames), 0.01))

    movements = []
    for frame, cells, is_blind, start, end in zip(frames, *activity, bounds, bounds[1:], strict=False):
        regions = [*region_boxes(cells)]
        if frame["motion"] is not None and (frame["moving"] or is_blind):
            field = frame["motion"].reshape(frame["height"] // CELL, frame["width"] // CELL, 2)
            regions += [*region_boxes(field.any(axis=2), _LEAST_REGION)]
        crop = Box(*frame["crop"])
        boxes = np.reshape([crop.inner(Box(*region)) for region in regions], (-1, 4))
        movements += movements_in(boxes, start, end, shown_size(source, frame))
    return movements
