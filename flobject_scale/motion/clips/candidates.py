"""The whole things that move in a picture's neighbours, which a clip could bring into it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.media import jpeg
from flobject_scale.motion.clips.grounds import Scene
from flobject_scale.motion.clips.layers import grown
from flobject_scale.motion.films import frames_like_picture
from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import cover, masked_mean
from flobject_scale.objects.head import has_moved
from flobject_scale.search.frame_tokens import tokens_of_frames
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_LINES
from flobject_scale.vision.picture import Box

_VIDEOS = 16
_NEARBY_SECONDS = 4  # on each side of a neighbour, in which a better view is looked for
_LEAST_SCORE = 0.6  # of an object, with learned features; scraps and parts score less
_LEAST_SIDE = 0.14  # of the frame's short side: the root of a box's area. A smaller thing has too few pixels
_LEAST_MOVING = 0.2  # of an object's area. Only its textured cells show their motion
_LEAST_COVER = 0.2  # of a cell, that makes it a thing's
_AROUND_CELLS = 4
_LEAST_EXPLAINED = 0.87
CLEARANCE = 0.012  # of the frame's sides, that a whole thing keeps from its edge


class Candidate(NamedTuple):
    """A thing that moves in a stored frame. Its mask and velocity are in that frame's pixels."""

    hit: Hit
    crop: Box  # where the stored frame lies in its source's frame
    scene: Scene
    mask: np.ndarray  # (height, width) bool
    velocity: np.ndarray  # (2,) x and y per 1/25 s, against the scene
    score: float  # from 0 to 1: how surely it is one whole object


def candidates_for(searcher: Searcher, analyzer: Analyzer, picture: np.ndarray, by: str | None) -> Iterator[Candidate]:
    """Yield the whole, moving objects in one frame from each of the videos that are most like a working picture."""
    neighbours = frames_like_picture(searcher, picture, _VIDEOS, by)
    hits = [_clearest_frame(searcher.catalogue, hit) for hit in neighbours]
    for hit, row in zip(hits, searcher.frames(hits, ["image", "motion", "height", "crop"]), strict=True):
        tokens = None
        if analyzer.settings.features.feature_set.has_tokens:
            [tokens] = tokens_of_frames(searcher.catalogue, analyzer.settings, [hit.frame_id])
        scene = Scene.of(jpeg.decode(row["image"]), analyzer, tokens)
        motion = _motion_of(row)
        is_moving = has_moved(motion)
        for number, region in enumerate(scene.objects, 1):
            mask = scene.instances == number
            moving_share = masked_mean(mask, is_moving)
            # A classic score does not tell a part from a whole, but the rest of a thing moves too.
            is_entire = region.score >= _LEAST_SCORE if scene.has_tokens else _explains(mask, is_moving)
            is_alone = not scene.instances[grown(mask, 2) & ~mask].any()  # another may hide a part of it, or be one
            if is_entire and is_alone and moving_share >= _LEAST_MOVING and _is_in_view(region.box, mask.shape):
                velocity = masked_mean(mask, motion * is_moving[..., None]) / moving_share
                velocity *= min(mask.shape) / NOMINAL_LINES
                yield Candidate(hit, Box(*row["crop"]), scene, mask, velocity, region.score)


def _clearest_frame(catalogue: Catalogue, hit: Hit) -> Hit:
    """Return the hit, moved to the nearby frame of its shot that has the largest moving region clear of the edge."""
    if hit.time is None or hit.start is None or hit.end is None:
        return hit
    [source] = catalogue.sources.get_many([hit.source_id]).values()
    start = max(hit.time - _NEARBY_SECONDS, hit.start)
    end = min(hit.time + _NEARBY_SECONDS, hit.end)
    rows = catalogue.frames_between(source, start, end, ["time", "moving", "motion", "height"])
    areas = [_largest_inner_region(has_moved(_motion_of(row))) if row["moving"] else 0 for row in rows]
    if not any(areas):
        return hit
    best = rows[int(np.argmax(areas))]
    return replace(hit, frame_id=best["frame_id"], time=best["time"])


def _motion_of(row: dict) -> np.ndarray:
    """Return a stored frame's independent motion, as (rows, columns, 2)."""
    return np.array(row["motion"], np.float32).reshape(row["height"] // CELL, -1, 2)


def _largest_inner_region(cells: np.ndarray) -> int:
    """Return the area of a bool grid's largest region that keeps off its edge, after small gaps are closed."""
    closed = cv2.morphologyEx(cells.view(np.uint8), cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8))
    _, regions, stats, _ = cv2.connectedComponentsWithStats(closed)
    areas = stats[:, cv2.CC_STAT_AREA]
    areas[np.concatenate([[0], regions[0], regions[-1], regions[:, 0], regions[:, -1]])] = 0
    return int(areas.max())


def _explains(mask: np.ndarray, is_moving: np.ndarray) -> bool:
    """Tell whether nearly all moving cells around a mask's thing are the thing's own."""
    cells = cover(mask, is_moving.shape) > _LEAST_COVER
    return (is_moving & grown(cells, 1)).sum() >= _LEAST_EXPLAINED * (is_moving & grown(cells, _AROUND_CELLS)).sum()


def _is_in_view(box: tuple[int, int, int, int], shape: tuple[int, ...]) -> bool:
    """Tell whether a box is large enough, and clear of the edge of a frame of that shape."""
    size = np.array(shape[1::-1])
    near = np.array(box[:2])
    is_clear = min(*(near / size), *(1 - (near + box[2:]) / size)) >= CLEARANCE
    return is_clear and box[2] * box[3] >= (_LEAST_SIDE * size.min()) ** 2
