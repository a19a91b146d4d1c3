"""A look is what one stored frame shows: its speeds, quality and flags. Looks add up to a shot's or window's row."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import cv2
import numpy as np
import pyarrow as pa

from flobject_scale import quality
from flobject_scale.names import FLAGS
from flobject_scale.stages.frame_table import decoded_frames
from flobject_scale.stages.work import runs_of
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points
from flobject_scale.vision.picture import grey, halved

_BATCH_FRAMES = 8  # that are decoded at a time
_STATIC_CAMERA = 0.1  # pixels per 1/25 s
_LEAST_DRIFT = 0.5  # pixels a second
_BLACK = 24  # the brightest cell's level
_FLAT = 6  # the most that a plain background varies between neighbouring pixels
_STROKE = 64  # and the least that the edge of a letter does

# What a title looks like. Shares are of the picture unless they say otherwise.
_LEAST_FLAT_CELLS = 0.25  # a picture with fewer flat cells is not looked at in full
_LEAST_FLAT = 0.7
_LEAST_STROKES = 0.3  # of the pixels that are not flat
_LETTER_GAPS_A_SIDE = 20  # strokes closer than this part of the short side are joined into a line
_LEAST_LINE_PIXELS = 6  # of a line's height
_TALLEST_LINE = 0.4
_LEAST_LINE_ASPECT = 1.8
_LEAST_LINE_FILL = 0.45  # of its bounding box
_LEAST_TEXT_AMONG_MARKS = 0.4
_LEAST_TEXT = 0.003


Look = dict[str, Any]

_MEASURES = ("camera_motion", "object_motion", "drift", *quality.COLUMN_NAMES)  # each is null if it is not known
LOOK = pa.struct(
    [("time", pa.float64()), *((name, pa.float32()) for name in _MEASURES), ("flags", pa.list_(pa.string()))]
)


def looks_of(rows: Sequence[dict[str, Any]], source: str) -> list[Look]:
    """Return the look of each of some rows of the frames table, which are from one source."""
    batches = runs_of((row | {"source": source} for row in rows), weight=lambda _: 1, limit=_BATCH_FRAMES)
    return [look for batch in batches for look in _looks_of_batch(batch)]


def _looks_of_batch(rows: Sequence[dict[str, Any]]) -> Iterator[Look]:
    """Decode a few frames, and yield their looks."""
    frames = decoded_frames(rows)
    columns: dict[str, Any] = {function.__name__: function(frames) for function in quality.COLUMNS}
    for number, row in enumerate(rows):
        values = {name: column[number] for name, column in columns.items()}
        camera_speed, object_speed = _speeds(row) or (None, None)
        flags = _plain_flags(grey(frames.images[number]))
        flags += quality.flags_of(values, is_plain=row["blank"] or bool(flags))
        speeds = {"camera_motion": camera_speed, "object_motion": object_speed}
        yield {"time": row["time"], "flags": flags, "drift": _drift(frames.camera_paths[number])} | speeds | values


def summary_of(looks: Sequence[Look], *, has_event: bool) -> dict[str, Any]:
    """Return the columns of a shot or window that follow from its frames' looks, which are in order of time."""
    camera_motion = _mean(looks, "camera_motion") or 0.0
    object_motion = (_mean(looks, "object_motion") or 0.0) if has_event else 0.0
    is_static = not has_event and camera_motion < _STATIC_CAMERA
    counts = Counter(flag for look in looks for flag in look["flags"])
    is_set = {flag: count > len(looks) / 2 for flag, count in counts.items()}
    is_set["text"] = counts["text"] > len(looks) / 3  # subtitles come and go
    is_set["static"] = is_static
    # One pair of frames hardly shows a very slow pan or zoom. Such a shot is both static and rigid.
    is_set["rigid"] = not has_event and (not is_static or (_mean(looks, "drift") or 0.0) > _LEAST_DRIFT)
    is_set["black"] = is_static and counts["black"] == len(looks)
    return {
        "motion": round(camera_motion + object_motion, 3),
        "camera_motion": round(camera_motion, 3),
        "object_motion": round(object_motion, 3),
        "flags": [flag for flag in FLAGS if is_set.get(flag)],
        **{name: _mean(looks, name) for name in quality.COLUMN_NAMES},
        "first_frame": looks[0]["time"],
        "last_frame": looks[-1]["time"],
    }


def _mean(looks: Sequence[Look], name: str) -> float | None:
    """Return a measure's mean over the looks that have it, or None if none has."""
    values = [look[name] for look in looks if look[name] is not None]
    return round(fmean(values), 6) if values else None


def _plain_flags(luma: np.ndarray) -> list[str]:
    """Return "title" or "black" for a grey picture that is one of those."""
    cells = halved(halved(halved(luma)))
    # The test for a title is costly, so make it only if the cells are largely plain, but not all.
    may_be_title = np.ptp(cells) > _FLAT and _flat_share(_edges(cells)) > _LEAST_FLAT_CELLS
    if may_be_title and _is_title(luma):
        return ["title"]
    return ["black"] if cells.max() <= _BLACK else []


def _speeds(row: dict[str, Any]) -> tuple[float, float] | None:
    """Return a frame's mean camera and object speeds, in pixels per 1/25 s at 240 lines, or None without flow."""
    if row["motion"] is None or row["blank"]:  # on one flat colour, flow follows the noise
        return None
    points = grid_points((row["height"] // CELL, row["width"] // CELL))
    camera_flow = cv2.perspectiveTransform(points, row["camera"].reshape(3, 3)) - points
    camera_pixels = np.nan_to_num(_lengths(camera_flow)).clip(max=NOMINAL_LINES)  # a bad homography can give anything
    to_nominal = NOMINAL_LINES / min(row["height"], row["width"]) * NOMINAL_GAP / (row["gap"] or NOMINAL_GAP)
    object_speed = row.get("object_speed")
    if object_speed is None:  # an older release stored only the field
        object_speed = float(_lengths(row["motion"]).mean())
    elif row.get("movements") == []:  # what the flow shows is rain, a clock or noise
        object_speed = 0.0
    return to_nominal * float(camera_pixels.mean()), object_speed


def _drift(path: np.ndarray | None) -> float | None:
    """Return how far a camera's path ends from its start, in pixels at 240 lines, and by the second if it is longer."""
    if path is None:
        return None
    seconds, *move = path[-1] - path[0]
    return math.hypot(*move) / max(float(seconds), 1)


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the (n,) lengths of float32 (x, y) vectors, in an array of any shape. As complex numbers that is fast."""
    return np.abs(np.ascontiguousarray(vectors).reshape(-1).view(np.complex64))


def _edges(luma: np.ndarray) -> np.ndarray:
    """Return the morphological gradient of a grey picture: the range of levels in each pixel's 3 x 3 neighbourhood."""
    return cv2.morphologyEx(luma, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))


def _flat_share(edges: np.ndarray) -> float:
    """Return the share of the pixels whose gradient is as low as a plain background's."""
    return np.count_nonzero(edges <= _FLAT) / edges.size


def _is_title(luma: np.ndarray) -> bool:
    """Tell whether a grey picture is plain but for sharp marks, many of which lie in rows as letters do."""
    edges = _edges(luma)
    strokes = (edges >= _STROKE).view(np.uint8)
    flat_share = _flat_share(edges)
    if flat_share < _LEAST_FLAT or strokes.mean() < _LEAST_STROKES * (1 - flat_share):
        return False
    # Join neighbouring strokes sideways, so that a line of text becomes one wide, well filled mark.
    letter_gap = min(luma.shape) // _LETTER_GAPS_A_SIDE
    marks = cv2.morphologyEx(strokes, cv2.MORPH_CLOSE, np.ones((1, letter_gap), np.uint8))
    _, _, statistics, _ = cv2.connectedComponentsWithStats(marks)
    _, _, widths, heights, areas = statistics[1:].T  # the first component is the background
    is_line = (heights >= _LEAST_LINE_PIXELS) & (heights < _TALLEST_LINE * len(luma))
    is_line &= (widths > _LEAST_LINE_ASPECT * heights) & (areas > _LEAST_LINE_FILL * widths * heights)
    return bool(areas[is_line].sum() > max(_LEAST_TEXT_AMONG_MARKS * areas.sum(), _LEAST_TEXT * luma.size))
