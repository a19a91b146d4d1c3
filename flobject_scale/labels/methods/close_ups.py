"""A second look at small detections. A small thing's tokens spill past its outline, which bloats and merges boxes."""

from collections.abc import Callable

import numpy as np

from flobject_scale.vision.boxes import areas, centres, intersections, overlaps
from flobject_scale.vision.picture import scaled

Detect = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]  # a picture's (n, 4) boxes and (n,) scores

_SMALL_SIZE = 50  # pixels: the root of the area of a box that gets a close-up
_LEAST_SCORE = 0.3
_MOST_CLOSE_UPS = 8
_MARGIN = 0.25  # of the box's size, on each side
_CLOSE_SIZE = 170  # pixels, to which the box is enlarged
_MOST_ZOOM = 6
_SAME_OBJECT = 0.4  # IoU
_INSIDE = 0.6  # the share of a box that lies in another, from which it is of the same things


def looked_closer(
    picture: np.ndarray, boxes: np.ndarray, scores: np.ndarray, detect: Detect
) -> tuple[np.ndarray, np.ndarray]:
    """Replace the best small boxes by what `detect` finds there in an enlarged crop. Boxes are given best first."""
    is_due = (np.sqrt(areas(boxes)) < _SMALL_SIZE) & (scores >= _LEAST_SCORE)
    is_kept = np.ones(len(boxes), bool)
    found_boxes = np.zeros((0, 4), np.float32)
    found_scores = np.zeros(0, np.float32)
    for number in np.flatnonzero(is_due)[:_MOST_CLOSE_UPS]:
        box = boxes[number]
        close_boxes, close_scores = _in_close_up(picture, box, detect)
        is_there = (np.abs(centres(close_boxes) - centres(box)) < box[2:] / 2).all(axis=1)
        if close_scores[is_there].max(initial=0) >= _LEAST_SCORE:
            is_kept &= intersections(box[None], boxes)[0] < _INSIDE * areas(boxes)
            is_new = is_there & (overlaps(close_boxes, found_boxes).max(axis=1, initial=0) < _SAME_OBJECT)
            found_boxes = np.vstack([found_boxes, close_boxes[is_new]])
            found_scores = np.append(found_scores, close_scores[is_new])
    return np.vstack([found_boxes, boxes[is_kept]]), np.append(found_scores, scores[is_kept])


def close_up_of(box: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, float]:
    """Return the window around a box in a picture of that shape, as a box of whole pixels, and its zoom."""
    size = np.sqrt(areas(box) + 1)
    near = np.clip(box[:2] - _MARGIN * size, 0, np.subtract(shape[1::-1], 1)).astype(int)
    far = np.ceil(box[:2] + box[2:] + _MARGIN * size).astype(int).clip(near + 1, shape[1::-1])
    return np.concatenate([near, far - near]), min(_CLOSE_SIZE / size, _MOST_ZOOM)


def _in_close_up(picture: np.ndarray, box: np.ndarray, detect: Detect) -> tuple[np.ndarray, np.ndarray]:
    """Detect in an enlarged crop around a box, and return the boxes in the picture's own pixels, with their scores."""
    (x, y, width, height), zoom = close_up_of(box, picture.shape)
    boxes, scores = detect(scaled(picture[y : y + height, x : x + width], zoom))
    return boxes / zoom + (x, y, 0, 0), scores
