"""A track's masks at the frames between those in which it was seen."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
from pycocotools import mask as rle

from flobject_scale.vision.boxes import centres, grown, hull
from flobject_scale.vision.crf import along_colours
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import grey, resized

_LONGEST_GAP = 1.0  # seconds; a thing that is not seen for longer is taken to be hidden, and has no mask meanwhile
_SAME_TIME = 1e-3
_MARGIN = 0.15  # around a box
_PIXELS = 90_000  # at most, of the picture in which a mask is moved
_LEAST_SIDE = 48
_MOST_ZOOM = 2.0
_BLUR = 1.5  # pixels
_LOG_ODDS = 6.0


class Outline(NamedTuple):
    """Where one track was seen."""

    times: np.ndarray  # (n,) seconds
    boxes: np.ndarray  # (n, 4) in the pixels of the footage that was followed
    masks: Sequence[str]  # COCO's run-length codes, of that footage's size


class _View(NamedTuple):
    """A frame in which a track was seen."""

    picture: np.ndarray | None  # unless it is outside the frames that were given
    box: np.ndarray
    mask: np.ndarray


def masks_through(
    outlines: Sequence[Outline], frames: Iterable[tuple[float, np.ndarray]]
) -> Iterator[dict[int, np.ndarray]]:
    """Yield the masks of each frame, by their tracks' positions among the `outlines`. No two of them overlap.

    `frames` are all the times and RGB pictures of a video or of a span, in order, at the size of the footage that was
    followed. It reads up to a second of them ahead of what it yields.
    """
    if not outlines:
        yield from ({} for _ in frames)
        return
    starts, ends = np.array([outline.times[[0, -1]] for outline in outlines]).T
    for time, picture, nearby in _with_neighbours(frames):
        active = np.flatnonzero((starts <= time + _SAME_TIME) & (time - _SAME_TIME <= ends)).tolist()
        # Where masks overlap, the one that was seen more recently wins.
        staleness = [np.abs(outlines[number].times - time).min() for number in active]
        is_free = np.ones(picture.shape[:2], bool)
        masks = {}
        for _, number in sorted(zip(staleness, active, strict=True)):
            mask = _mask_at(outlines[number], time, picture, nearby)
            if mask is not None:
                masks[number] = mask & is_free
                is_free &= ~mask
        yield masks


def _with_neighbours(
    frames: Iterable[tuple[float, np.ndarray]],
) -> Iterator[tuple[float, np.ndarray, dict[float, np.ndarray]]]:
    """Yield each frame's time and picture, with the pictures within `_LONGEST_GAP` of it, by their times."""
    nearby: dict[float, np.ndarray] = {}
    waiting = deque[float]()
    for newest, picture in frames:
        nearby[newest] = picture
        waiting.append(newest)
        while newest - waiting[0] > _LONGEST_GAP:
            time = waiting.popleft()
            nearby = {other: kept for other, kept in nearby.items() if other >= time - _LONGEST_GAP}
            yield time, nearby[time], nearby
    for time in waiting:
        yield time, nearby[time], nearby


def _mask_at(outline: Outline, time: float, picture: np.ndarray, nearby: dict[float, np.ndarray]) -> np.ndarray | None:
    """Return a track's mask in one frame within its span, or None if it is hidden then."""

    def view(index: int) -> _View:
        mask = np.ascontiguousarray(rle.decode({"size": picture.shape[:2], "counts": outline.masks[index]}))
        return _View(nearby.get(outline.times[index]), outline.boxes[index], mask)

    after = int(np.searchsorted(outline.times, time - _SAME_TIME))
    if outline.times[after] - time <= _SAME_TIME:
        return view(after).mask.view(bool)
    start, end = outline.times[after - 1 : after + 1]
    if end - start > _LONGEST_GAP:
        return None
    return _blended(view(after - 1), view(after), (time - start) / (end - start), picture)


def _blended(before: _View, after: _View, share: float, picture: np.ndarray) -> np.ndarray:
    """Return the mask in a picture that is that share of the way from one view to another.

    Each view is moved with its box, and then along the flow that remains. The mean of their masks is then fitted to the
    picture's edges. All of that happens in a window around the thing.
    """
    travel = centres(after.box) - centres(before.box)
    shifts = np.array([-share * travel, (1 - share) * travel])  # from this picture to each view
    extents = np.array([cv2.boundingRect(view.mask) for view in (before, after)], float)
    extents[:, :2] -= shifts
    window = _Window.around(grown(hull(extents), _MARGIN), picture.shape)

    here = window.of(picture)
    belief = np.zeros(here.shape[:2], np.float32)
    for view, shift, weight in zip((before, after), shifts, (1 - share, share), strict=True):
        mask = window.of(view.mask * np.uint8(255), shift)
        if view.picture is not None:
            places = pixel_grid(*mask.shape) + _flow(here, window.of(view.picture, shift))
            mask = cv2.remap(mask, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        belief += np.float32(weight / 255) * mask
    log_odds = along_colours(_LOG_ODDS * (2 * cv2.GaussianBlur(belief, (0, 0), _BLUR) - 1), here)

    x, y, width, height = window.box
    result = np.zeros(picture.shape[:2], bool)
    result[y : y + height, x : x + width] = resized(log_odds, width, height, cv2.INTER_LINEAR) > 0
    return result


class _Window(NamedTuple):
    """A part of a frame, and the width and height that it is worked on at."""

    box: np.ndarray  # (4,) integers
    size: np.ndarray  # (2,) integers

    @classmethod
    def around(cls, box: np.ndarray, shape: tuple[int, ...]) -> Self:
        """Return the window of as much of a box as lies in a frame of that shape, and of one pixel at least."""
        frame_size = np.array(shape[1::-1])
        near = box[:2].clip(0, frame_size - 1).astype(int)
        extent = np.ceil(box[:2] + box[2:]).clip(near + 1, frame_size).astype(int) - near
        zoom = min((_PIXELS / extent.prod()) ** 0.5, _MOST_ZOOM)
        return cls(np.concatenate([near, extent]), np.maximum(np.rint(extent * zoom).astype(int), _LEAST_SIDE))

    def of(self, plane: np.ndarray, shift: np.ndarray | float = 0) -> np.ndarray:
        """Cut it out of a frame or a mask, from a place that is shifted by (x, y) pixels."""
        scales = self.box[2:] / self.size
        transform = np.column_stack([np.diag(scales), self.box[:2] + shift + (scales - 1) / 2])
        flags = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR
        return cv2.warpAffine(plane, transform, self.size.tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _flow(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the dense flow between two RGB pictures, found at half their size."""
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
    solver.setFinestScale(1)
    return solver.calc(grey(first), grey(second), None)
