"""Watching a piece for things that move on their own, and for the camera's path, in ten small pictures a second."""

import math
from bisect import bisect_left, bisect_right
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter

from flobject_scale.media.movements import Movement, movements_in, region_boxes
from flobject_scale.media.video.render import display_size, has_plain_planes, orientation, settle_matrix
from flobject_scale.media.video.shrinking import shrunk
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.activity import activity_in, small_size, smoothed
from flobject_scale.vision.camera_path import camera_path
from flobject_scale.vision.picture import halved

_RATE = 10  # steps a second
_SLICE_SECONDS = 0.3  # that one movement covers
_LONGEST_STEP = 1.0  # seconds for which a picture counts as moving, however long it is shown
_PATH_SECONDS = 1.05  # of the camera's path that each frame keeps


class Watched(NamedTuple):
    """What was seen in a span of one shot."""

    movements: list[Movement]
    source_size: tuple[int, int]  # the width and height that their boxes refer to
    times: list[float]  # of the steps
    is_blind: np.ndarray  # for each step
    camera_path: np.ndarray  # (steps, 3): how far the scene has moved right, down and outward, in pixels at 240 lines

    def path_around(self, time: float) -> np.ndarray:
        """Return (n, 4) float32: the times and shifts of a second's steps, counted from those at `time`.

        The second has `time` in its middle, unless the shot starts or ends too soon for that.
        """
        if not self.times:
            return np.zeros((1, 4), np.float32)
        start = max(min(time - _PATH_SECONDS / 2, self.times[-1] - _PATH_SECONDS), self.times[0])
        current = max(bisect_right(self.times, time) - 1, 0)
        first = min(bisect_left(self.times, start), current)
        stop = bisect_right(self.times, start + _PATH_SECONDS)
        path = np.empty((stop - first, 4), np.float32)
        path[:, 0] = np.subtract(self.times[first:stop], time)
        path[:, 1:] = self.camera_path[first:stop] - self.camera_path[current]
        return path

    def is_blind_between(self, start: float, end: float) -> bool:
        """Tell whether so much of the picture changes, for much of a span, that a thing may have gone unseen."""
        first = max(bisect_right(self.times, start) - 1, 0)
        steps = self.is_blind[first : max(bisect_left(self.times, end), first + 1)]
        return bool(3 * np.count_nonzero(steps) >= len(steps))


class Watcher:
    """Keeps a small picture of each step's first frame, and finds the movements in them afterwards."""

    def __init__(self, reader: PieceReader) -> None:
        self._reader = reader
        self._source_size = (0, 0)  # the width and height of the first frame, as a player shows it
        self._times: list[float] = []
        self._pictures: list[np.ndarray] = []  # as coded, and so perhaps not upright
        self._next_step = -math.inf
        self._orientation = (False, False, False)
        self._size = (0, 0)
        self._scaler = VideoReformatter()

    def add(self, time: float, frame: av.VideoFrame) -> None:
        """Take the next frame."""
        step = time * _RATE + 0.01
        if step < self._next_step:
            return
        if not self._times:
            self._orientation = orientation(frame)
            self._size = small_size(frame.width, frame.height)
            width, height = display_size(frame, self._reader.pixel_shape)
            self._source_size = round(width), round(height)
        self._next_step = math.floor(step) + 1
        self._times.append(time)
        self._pictures.append(smoothed(self._shrunk(frame)))

    def watched(self, start: float, end: float) -> Watched:
        """Return what moves between two times, which have no change of shot between them."""
        first = bisect_left(self._times, start)
        stop = bisect_left(self._times, end)
        times = self._times[first:stop]
        if len(times) < 2:
            return Watched([], self._source_size, times, np.ones(len(times), bool), np.zeros((len(times), 3)))
        steps = np.diff(times)
        step_seconds = float(steps.clip(max=2 * np.median(steps)).mean())  # a long pause is left out
        path = camera_path(self._pictures[first:stop], times)
        cells, is_blind = activity_in(self._pictures[first:stop], step_seconds, path)
        bounds = [start if times[0] - start < step_seconds else times[0], *times[1:], end]
        movements = self._movements(self._upright(cells), bounds, step_seconds)
        return Watched(movements, self._source_size, times, is_blind, self._upright_path(path))

    def _movements(self, cells: np.ndarray, bounds: list[float], step_seconds: float) -> list[Movement]:
        """Return a movement for each region that is active in a few steps. Step `n` lasts up to `bounds[n + 1]`."""
        steps_a_slice = max(round(_SLICE_SECONDS / step_seconds), 1)
        active_steps = np.flatnonzero(cells.any(axis=(1, 2))).tolist()
        movements = []
        while active_steps:
            first = active_steps[0]
            count = bisect_left(active_steps, first + steps_a_slice)
            last = active_steps[count - 1]
            del active_steps[:count]
            end = min(bounds[last + 1], bounds[last] + max(_LONGEST_STEP, 1.5 * step_seconds))
            boxes = region_boxes(cells[first : last + 1].max(axis=0))
            movements += movements_in(boxes, bounds[first], end, self._source_size)
        return movements

    def _shrunk(self, frame: av.VideoFrame) -> np.ndarray:
        """Return a frame's luma at the small size."""
        width, height = self._size
        if has_plain_planes(frame) and width <= frame.width and height <= frame.height:
            return shrunk(frame, 0, width, height)
        settle_matrix(frame)
        sampled = self._scaler.reformat(frame, 2 * width, 2 * height, "gray", interpolation="POINT", threads=1)
        return halved(sampled.to_ndarray())

    def _upright_path(self, path: np.ndarray) -> np.ndarray:
        """Turn and mirror a (steps, 3) path as a player does the frames."""
        swap, flip_x, flip_y = self._orientation
        return (path[:, [1, 0, 2]] if swap else path) * (-1 if flip_x else 1, -1 if flip_y else 1, 1)

    def _upright(self, cells: np.ndarray) -> np.ndarray:
        """Turn and mirror (steps, rows, columns) as a player does the frames."""
        swap, flip_x, flip_y = self._orientation
        if swap:
            cells = cells.swapaxes(1, 2)
        return cells[:, :: -1 if flip_y else 1, :: -1 if flip_x else 1]
