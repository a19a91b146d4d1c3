"""Donors: things that moved in the store's videos, found by their likeness to a picture's objects.

Tracks come first, since a path gives the surest velocity. Then come discovered objects, and last the moving regions of
stored frames, which every store has. Sizes and speeds are at 240 lines.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import NamedTuple, TypeVar

import cv2
import numpy as np

from flobject_scale.media.movements import region_boxes
from flobject_scale.motion.films import film_of, frames_like_vector
from flobject_scale.motion.frames import MovingFrame, flow_around, moving_frames, velocity_in
from flobject_scale.motion.views import View, stored_tokens, window_around
from flobject_scale.objects.head import Head
from flobject_scale.objects.search import like_objects, like_tracks
from flobject_scale.search.filters import FrameFilter
from flobject_scale.search.object_hits import TrackHit
from flobject_scale.search.searcher import Hit, Searcher
from flobject_scale.search.track_paths import TrackPath, track_by_id
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.vision import CELL
from flobject_scale.vision.boxes import areas, centres, overlaps
from flobject_scale.vision.flow import NOMINAL_GAP, grid_points
from flobject_scale.vision.picture import Box, resized
from flobject_scale.vision.tokens import Tokens

_DONORS = 48  # for all of a picture's objects together; each costs a forward pass of 100 patches
_A_VIDEO = 3  # at most, since a thing's other moments say little that is new
_TRACKS = 16  # at most
_DISCOVERED = 8  # objects, at most
_FETCHED = 4  # times as many tracks as are wanted, since a crowd has many in one video
_SAME_THING = 0.3  # the IoU of two boxes in one frame
_LEAST_CELLS = 6  # of a moving region
_REGIONS = 2  # of a frame
_LEAST_REGION = 0.3  # of the area of the frame's largest
_VELOCITY_SECONDS = 0.2  # before and after a frame, over which a track's velocity is measured
_GROWTH_SECONDS = 0.6
_MOST_GROWTH = 0.03
_LEAST_OBJECTNESS = 1e-3

Item = TypeVar("Item")


class Donor(NamedTuple):
    """One thing in one stored frame."""

    hit: Hit
    view: View
    objectness: float  # from 0 to 1
    size: float  # the root of its area
    motion: np.ndarray  # (3,): its x and y velocity against the scene, and its growth
    camera: np.ndarray  # (4,)


class _Candidate(NamedTuple):
    hit: Hit
    frame: MovingFrame
    box: Box
    track: TrackPath | None = None


def find_donors(
    searcher: Searcher, objects: Sequence[View], scenes: Sequence[Hit], head: Head | None, allowed: FrameFilter
) -> list[Donor]:
    """Return a fixed number of moving things at most, which are like some objects or are in these like `scenes`."""
    catalogue = searcher.catalogue
    moving = replace(allowed, moving=True)
    tracks = []
    discovered = []
    frames = [scenes]
    for view in objects:
        tracks.append(like_tracks(searcher, view.embedding, _FETCHED * _TRACKS // len(objects), allowed))
        discovered.append(like_objects(searcher, view.embedding, _DISCOVERED, moving).items())
        frames.append(frames_like_vector(searcher, view.as_scene(), _DONORS, allowed))
    candidates = chain(
        islice(_distinct(_tracks(catalogue, _in_turn(tracks))), _TRACKS),
        islice(_discovered(catalogue, _in_turn(discovered)), _DISCOVERED),
        _regions(catalogue, _in_turn(frames)),
    )
    chosen = list(islice(_distinct(candidates), _DONORS))
    parts = [(candidate.frame, window_around(candidate.box, candidate.frame.shape)) for candidate in chosen]
    all_tokens = stored_tokens(parts, searcher.settings)
    return [
        _donor(candidate, window, tokens, head)
        for candidate, (_, window), tokens in zip(chosen, parts, all_tokens, strict=True)
    ]


def _in_turn(lists: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """Yield the first of each list, then the second of each, and so on."""
    return (item for items in zip_longest(*lists) for item in items if item is not None)


def _distinct(candidates: Iterable[_Candidate]) -> Iterator[_Candidate]:
    """Leave out the candidates that repeat an earlier one, and all but the first few of a video."""
    counts = Counter[str]()
    seen: dict[str, list[tuple[float, ...]]] = {}  # boxes by frame id
    for candidate in candidates:
        film = film_of(candidate.hit)
        box = candidate.box.pixels(*candidate.frame.shape[::-1])
        boxes = seen.setdefault(candidate.hit.frame_id, [])
        if counts[film] < _A_VIDEO and not (boxes and overlaps(np.array([box]), np.array(boxes)).max() > _SAME_THING):
            counts[film] += 1
            boxes.append(box)
            yield candidate


def _frame_of(catalogue: Catalogue, hit: Hit) -> MovingFrame | None:
    return moving_frames(catalogue, [hit.frame_id]).get(hit.frame_id)


def _tracks(catalogue: Catalogue, hits: Iterable[TrackHit]) -> Iterator[_Candidate]:
    """Yield each track in the stored frame nearest to its clearest view, if it is on screen there."""
    for hit in hits:
        frame = _frame_of(catalogue, hit)
        _, track = track_by_id(catalogue, hit.track_id)
        if frame and track.is_on_screen(hit.source_id, frame.time) and min(hit.stored_box[2:]) >= CELL:
            yield _Candidate(hit, frame, Box.from_pixels(hit.stored_box, *frame.shape[::-1]), track)


def _discovered(catalogue: Catalogue, hits: Iterable[tuple[Hit, Box]]) -> Iterator[_Candidate]:
    for hit, box in hits:
        if frame := _frame_of(catalogue, hit):
            yield _Candidate(hit, frame, box)


def _regions(catalogue: Catalogue, hits: Iterable[Hit]) -> Iterator[_Candidate]:
    """Yield the largest moving regions of each frame."""
    for hit in hits:
        if not (frame := _frame_of(catalogue, hit)):
            continue
        # Only an object's textured cells show their motion, so closing fills the gaps between them.
        padded = np.pad(frame.is_moving, 1).view(np.uint8)
        closed = cv2.morphologyEx(padded, cv2.MORPH_CLOSE, np.ones((3, 3), np.uint8), borderValue=0)[1:-1, 1:-1]
        boxes = [Box(*corners) for corners in region_boxes(closed.view(bool), _LEAST_CELLS).tolist()]
        boxes.sort(key=lambda box: -box.area)
        yield from (
            _Candidate(hit, frame, box) for box in boxes[:_REGIONS] if box.area >= _LEAST_REGION * boxes[0].area
        )


def _donor(candidate: _Candidate, window: Box, tokens: Tokens, head: Head | None) -> Donor:
    """Outline the thing in a candidate's window, which has these tokens, and measure its motion."""
    frame = candidate.frame
    scores = head.scores(tokens).clip(_LEAST_OBJECTNESS, 1) if head else np.ones(tokens.grid.shape[:2])
    view = View.of(tokens, scores)
    cells = _on_cells(view.mask, window, frame.flow.shape)
    if candidate.track:
        motion = _motion_along(candidate.track, candidate.box, frame, cells)
    else:
        motion = np.append(velocity_in(frame.flow, cells), _growth_in(frame, cells))
    motion[2] = motion[2].clip(-_MOST_GROWTH, _MOST_GROWTH)
    size = np.sqrt(view.mask.mean() * window.area * np.prod(frame.shape)) * frame.scale
    return Donor(candidate.hit, view, float(scores[view.mask].mean()), size, motion, frame.camera)


def _on_cells(mask: np.ndarray, window: Box, shape: tuple[int, ...]) -> np.ndarray:
    """Return a window's mask as one of a whole frame's cells, whose grid has that shape. It is never empty."""
    pixels = np.zeros((shape[0] * CELL, shape[1] * CELL), np.float32)
    inside = window.of(pixels)
    inside[:] = resized(mask.astype(np.float32), inside.shape[1], len(inside), cv2.INTER_LINEAR)
    shares = resized(pixels, shape[1], shape[0])
    return shares >= shares.max() / 2


def _motion_along(track: TrackPath, box: Box, frame: MovingFrame, cells: np.ndarray) -> np.ndarray:
    """Return a track's velocity and growth at a stored frame, less those of the scene around its `cells`."""
    now = frame.time
    assert now is not None

    def boxes_around(seconds: float) -> tuple[np.ndarray, float]:
        """Return its (2, 4) boxes so long before and after the frame, and the steps of 1/25 s between them."""
        times = np.clip([now - seconds, now + seconds], track.times[0], track.times[-1])
        return np.array([track.box_at(time) for time in times]), max((times[1] - times[0]) / NOMINAL_GAP, 1)

    scale = frame.scale * np.sqrt(box.area * np.prod(frame.shape) / areas(track.box_at(now)))
    boxes, steps = boxes_around(_VELOCITY_SECONDS)
    velocity = np.diff(centres(boxes), axis=0)[0] * scale / steps - flow_around(frame.flow, cells)
    boxes, steps = boxes_around(_GROWTH_SECONDS)
    # Its height, as its width changes with every stride and turn.
    return np.append(velocity, np.log(boxes[1, 3] / boxes[0, 3]) / steps)


def _growth_in(frame: MovingFrame, cells: np.ndarray) -> float:
    """Return the rate at which the flow in some cells spreads from their middle, apart from the camera's."""
    offsets = grid_points(cells.shape)[cells] * frame.scale
    offsets = offsets - offsets.mean(axis=0)
    flow = frame.own_flow[cells] - np.median(frame.own_flow[cells], axis=0)
    return float(np.median(np.sum(offsets * flow, axis=1) / (np.sum(offsets**2, axis=1) + CELL**2)))
