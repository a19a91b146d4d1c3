"""The separate things in one frame: its figure, divided among the boxes that the model predicts."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.tracks.figure import Look, Scene
from flobject_scale.vision.boxes import areas, centres, intersections
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import unit

_LEAST_SIDE = 1 / 80  # of the frame's short side: the root of the smallest thing's area
_LEAST_BOX_SCORE = 0.25
_LEAST_FILL = 0.15  # of a box, by figure that no better box has
_LEAST_OWN = 0.3  # of the figure in a box, likewise
_MOST_INSIDE = 0.8  # of a box, that lies in a better one
_STRAY_SHARE = 0.25  # of the largest mask that it touches, under which figure outside all boxes joins that mask
_MOST_COVERED = 0.2  # of a patch of foreground, by figure, for it to be a thing of its own
_COLOUR_LEVELS = 5
_BANDS = 2  # from top to bottom, each with its own histogram
_LEVEL_OF = (np.sqrt(np.arange(256) / 256) * (_COLOUR_LEVELS + 1) - 1).clip(0).astype(np.uint8)  # finer where dark


class Detection(NamedTuple):
    """One thing in one frame."""

    box: np.ndarray  # (4,) in the frame's pixels. It may reach behind other things, and so past the mask
    window: tuple[slice, slice]  # the rows and columns around its mask
    mask: np.ndarray  # bool, of that window's size
    objectness: float
    moves: bool  # on its own
    velocity: np.ndarray  # (2,) pixels a second
    colours: np.ndarray  # a histogram
    embedding: np.ndarray | None  # with learned features
    is_alone: bool  # it touches no other thing


def detections_in(picture: np.ndarray, scene: Scene, analyzer: Analyzer) -> list[Detection]:
    """Return the things in a frame. No two of their masks overlap."""
    least_area = (_LEAST_SIDE * min(picture.shape[:2])) ** 2
    detections = []
    for look in scene.looks:
        figure = _with_missed_foreground(look, scene.foreground)
        for mask, box in _instances(figure, _predicted_boxes(look, analyzer)):
            if np.count_nonzero(mask) >= least_area:
                detections.append(_detection(picture, scene, look, mask, box))
    return detections


def _with_missed_foreground(look: Look, foreground: np.ndarray | None) -> np.ndarray:
    """Return a look's figure, with the patches of foreground that it has missed: they may be things of a new kind."""
    if foreground is None:
        return look.figure
    count, regions = cv2.connectedComponents(foreground[look.close_up.window])
    is_missed = np.bincount(regions[look.figure], minlength=count) < _MOST_COVERED * np.bincount(regions.ravel())
    is_missed[0] = False
    return look.figure | is_missed[regions]


def _predicted_boxes(look: Look, analyzer: Analyzer) -> np.ndarray:
    """Return the (n, 4) likely boxes of a look, best first, in the pixels of its window."""
    if not (look.tokens and analyzer.box_head):
        return np.zeros((0, 4), np.float32)
    boxes, scores = analyzer.box_head.boxes(look.tokens, look.figure.shape)
    return boxes[scores >= _LEAST_BOX_SCORE]


def _instances(figure: np.ndarray, boxes: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Divide a figure among boxes, and yield each thing's mask. One that touches another comes with its box.

    A box gathers the regions that it covers, so that a pole does not cut a thing in two. What no box covers is a thing
    of its own, unless it is a small part of a region that a box has.
    """
    boxes = _supported(boxes, figure)
    count, regions = cv2.connectedComponents(figure.view(np.uint8))
    ys, xs = np.nonzero(figure)
    region_of = regions[ys, xs]
    owner_of = len(boxes) + region_of  # numbers past the boxes' stand for the regions
    if len(boxes):
        # The distance from each box's middle, in units that make it 1 on the box's edge.
        offsets = np.abs(np.column_stack([xs, ys])[:, None] + 0.5 - centres(boxes)) / (boxes[:, 2:] / 2)
        is_inside = offsets.max(axis=2).min(axis=1) <= 1
        nearest = np.power(offsets, 4).sum(axis=2).argmin(axis=1)
        inside_areas = np.bincount(region_of[is_inside], minlength=count)
        is_stray = np.bincount(region_of[~is_inside], minlength=count) < _STRAY_SHARE * inside_areas
        has_box = inside_areas > _STRAY_SHARE * np.bincount(region_of, minlength=count)
        owner_of = np.where(is_stray[region_of] | has_box[region_of], nearest, owner_of)

    pairs = np.unique(owner_of * count + region_of)
    owners_a_region = np.bincount(pairs % count, minlength=count)
    for owner in np.unique(owner_of):
        is_own = owner_of == owner
        mask = np.zeros_like(figure)
        mask[ys[is_own], xs[is_own]] = True
        touches_another = owners_a_region[region_of[is_own]].max() > 1
        yield mask, boxes[owner] if touches_another and owner < len(boxes) else None


def _supported(boxes: np.ndarray, figure: np.ndarray) -> np.ndarray:
    """Return those boxes that have enough figure of their own, and are not parts of better ones."""
    unclaimed = figure.copy()
    kept = np.zeros((0, 4), np.float32)
    for box in boxes:
        left, top, right, bottom = np.rint([*box[:2], *(box[:2] + box[2:])]).astype(int).clip(0)
        window = np.s_[top:bottom, left:right]
        is_part = intersections(box[None], kept).max(initial=0) > _MOST_INSIDE * areas(box)
        least_own = max(_LEAST_FILL * areas(box), _LEAST_OWN * np.count_nonzero(figure[window]))
        if not is_part and np.count_nonzero(unclaimed[window]) > least_own:
            kept = np.vstack([kept, box])
            unclaimed[window] = False
    return kept


def _detection(picture: np.ndarray, scene: Scene, look: Look, mask: np.ndarray, box: np.ndarray | None) -> Detection:
    """Describe the thing with that mask, which is of the size of the look's window. Without a `box`, it is alone."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    origin = np.array([*look.close_up.box[:2], 0, 0], np.float32)
    left, top = np.add(look.close_up.box[:2], (x, y))
    window = np.s_[top : top + height, left : left + width]
    tight = mask[y : y + height, x : x + width]

    cover = resized(mask.astype(np.float32), *look.objectness.shape[::-1], cv2.INTER_AREA)
    weights = cover**3 / (cover**3).sum()  # patches on the outline are partly background
    ys, xs = np.nonzero(tight)
    step = len(ys) // 500 + 1
    rows, columns = scene.motion.own_speed.shape
    cells = (ys[::step] + top) * rows // len(picture), (xs[::step] + left) * columns // picture.shape[1]
    return Detection(
        box=origin + ((x, y, width, height) if box is None else box),
        window=window,
        mask=tight,
        objectness=float((weights * look.objectness).sum()),
        moves=scene.motion.is_own(cells),
        velocity=np.median(scene.motion.velocity[cells], axis=0),
        colours=_colours(picture[window][ys[::step], xs[::step]], ys[::step] * _BANDS // height),
        embedding=unit(np.tensordot(weights, look.tokens.patches())) if look.tokens else None,
        is_alone=box is None,
    )


def _colours(pixels: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Return the histogram of (n, 3) RGB pixels and the bands that they lie in. It sums to 1."""
    shape = (_BANDS, *[_COLOUR_LEVELS] * 3)
    bins = np.ravel_multi_index((bands, *_LEVEL_OF[pixels].T), shape)
    return (np.bincount(bins, minlength=np.prod(shape)) / len(bins)).astype(np.float32)
