"""The separate things in one frame: its figure, divided among the boxes that the model predicts."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.analyzer import Analyzer
from flobject_scale.objects.embedding import cover, descriptors_for_embedding, masked_mean
from flobject_scale.tracks.close_ups import LEAST_SIDE
from flobject_scale.tracks.figure import Look, Scene
from flobject_scale.tracks.motion import Motion
from flobject_scale.vision.boxes import areas, centres, intersections
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES
from flobject_scale.vision.tokens import unit

_LEAST_FILL = 0.15  # of a box, by figure that no better box has
_LEAST_OWN = 0.3  # of the figure in a box, likewise
_MOST_INSIDE = 0.8  # of a box, that lies in a better one
_LEAST_COVER = 0.85  # of a region that is no box's main one, for it to go to the boxes
_LEAST_NEW = 0.5  # of a mask, that no other close-up has given
_SWAYING_SHARE = 0.25
_WALKING_PACE = 0.4
_LEAST_OBJECTNESS = 0.5
_SAMPLED_PIXELS = 500
_MOST_COVERED = 0.2  # of a region of foreground, by figure, for it to be a thing of its own
_COLOUR_LEVELS = 5
_BANDS = 2  # from top to bottom, each with its own histogram
_LEVEL_OF = (np.sqrt(np.arange(256) / 256) * (_COLOUR_LEVELS + 1) - 1).clip(0).astype(np.uint8)  # finer where dark


class Detection(NamedTuple):
    """One thing in one frame."""

    box: np.ndarray  # (4,) around its mask, in the frame's pixels
    window: tuple[slice, slice]  # the rows and columns around its mask
    mask: np.ndarray  # bool, of that window's size
    objectness: float
    pace: float  # its own speed, in roots of its box's area a second; 0 if it is still
    velocity: np.ndarray  # (2,) pixels a second
    colours: np.ndarray  # a histogram
    embedding: np.ndarray
    is_alone: bool  # it touches no other thing

    @property
    def area(self) -> int:
        return int(np.count_nonzero(self.mask))


class _Instance(NamedTuple):
    mask: np.ndarray  # bool, of the size of a look's window
    is_alone: bool


def detections_in(picture: np.ndarray, scene: Scene, analyzer: Analyzer) -> list[Detection]:
    """Return the things in a frame. No two of their masks overlap."""
    least_area = (LEAST_SIDE * min(picture.shape[:2])) ** 2
    found = []
    for look in scene.looks:
        figure = _with_missed_foreground(look, scene.foreground)
        boxes = _supported(look.boxes, figure)
        descriptors = descriptors_for_embedding(look.close_up.picture, look.tokens, analyzer.settings)
        for instance in _instances(figure, boxes, least_area):
            is_cut = look.close_up.cuts(instance.mask, picture.shape)
            found.append((is_cut, _detection(picture, scene.motion, look, descriptors, instance)))
    # Close-ups overlap. A thing is taken from the closest one that has all of it, or else from that which has most.
    found.sort(key=lambda pair: (True, -pair[1].area) if pair[0] else (False, 0))
    detections = _without_repeats([detection for _, detection in found], picture.shape)
    return detections if scene.motion.is_travelling else _with_swaying_stilled(detections)


def _with_swaying_stilled(detections: list[Detection]) -> list[Detection]:
    """Count a thing as still if it is slow for its size, while an object in the same frame is far faster for its."""
    top_pace = max((found.pace for found in detections if found.objectness > _LEAST_OBJECTNESS), default=0)
    least_pace = min(_SWAYING_SHARE * top_pace, _WALKING_PACE)
    return [found if found.pace >= least_pace else found._replace(pace=0) for found in detections]


def _without_repeats(detections: list[Detection], shape: tuple[int, ...]) -> list[Detection]:
    """Drop each detection that earlier ones mostly cover, and take their pixels out of the masks of the others."""
    is_taken = np.zeros(shape[:2], bool)
    kept = []
    for detection in detections:
        rest = detection._replace(mask=detection.mask & ~is_taken[detection.window])
        if rest.area > _LEAST_NEW * detection.area:
            kept.append(rest)
            is_taken[rest.window] |= rest.mask
    return kept


def _with_missed_foreground(look: Look, foreground: np.ndarray | None) -> np.ndarray:
    """Return a look's figure, with the regions of foreground that it has missed: they may be things of a new kind."""
    if foreground is None:
        return look.figure
    count, regions = cv2.connectedComponents(foreground[look.close_up.window])
    is_missed = np.bincount(regions[look.figure], minlength=count) < _MOST_COVERED * np.bincount(regions.ravel())
    is_missed[0] = False
    return look.figure | is_missed[regions]


def _instances(figure: np.ndarray, boxes: np.ndarray, least_area: float) -> Iterator[_Instance]:
    """Divide a figure among (n, 4) boxes, and yield the things of at least that area.

    A connected region that the boxes cover goes to them, each pixel to the nearest. A box can thus gather several
    regions, and share one. Any other region is a thing of its own.
    """
    count, regions = cv2.connectedComponents(figure.view(np.uint8))
    ys, xs = np.nonzero(figure)
    region_of = regions[ys, xs]  # for each of those pixels, as is the next
    owner_of = len(boxes) + region_of  # a box's position, or past those, a region's number
    if len(boxes):
        # Each pixel's distance from each box's middle, in units that make it 1 on the box's sides: (boxes, pixels).
        middles = centres(boxes)
        across = np.square((xs.astype(np.float32) - middles[:, :1]) / (boxes[:, 2:3] / 2))
        down = np.square((ys.astype(np.float32) - middles[:, 1:]) / (boxes[:, 3:4] / 2))
        is_inside = np.maximum(across, down).min(axis=0) <= 1
        nearest = (across**2 + down**2).argmin(axis=0)  # the fourth powers make its contours nearly rectangles
        is_covered = np.bincount(region_of, is_inside) > _LEAST_COVER * np.bincount(region_of)
        for box in np.unique(nearest[is_inside]):
            is_covered[np.bincount(region_of[is_inside & (nearest == box)]).argmax()] = True  # its main region
        owner_of = np.where(is_covered[region_of], nearest, owner_of)

    owner_has_region = np.zeros((len(boxes) + count, count), bool)
    owner_has_region[owner_of, region_of] = True
    is_shared = owner_has_region.sum(axis=0) > 1
    for owner in np.flatnonzero(np.bincount(owner_of) >= least_area):
        mask = np.zeros_like(figure)
        mask[ys[owner_of == owner], xs[owner_of == owner]] = True
        yield _Instance(mask, is_alone=not np.any(owner_has_region[owner] & is_shared))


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


def _detection(
    picture: np.ndarray, motion: Motion, look: Look, descriptors: np.ndarray, instance: _Instance
) -> Detection:
    """Describe one of the things in a look, which has those descriptors."""
    x, y, width, height = cv2.boundingRect(instance.mask.view(np.uint8))
    mask = instance.mask[y : y + height, x : x + width].copy()
    left, top = np.add(look.close_up.box[:2], (x, y)).tolist()

    # Colours and motion are taken from some of its pixels.
    ys, xs = (axis[:: len(axis) // _SAMPLED_PIXELS + 1] for axis in np.nonzero(mask))
    rows, columns = motion.own_speed.shape
    on_patches = cover(instance.mask, look.objectness.shape)
    cells = (ys + top) * rows // len(picture), (xs + left) * columns // picture.shape[1]
    own_pixels_a_second = motion.speed_of(cells) / NOMINAL_GAP * min(picture.shape[:2]) / NOMINAL_LINES
    return Detection(
        box=np.array([left, top, width, height], np.float32),
        window=np.s_[top : top + height, left : left + width],
        mask=mask,
        objectness=float(masked_mean(on_patches, look.objectness)),
        pace=own_pixels_a_second / (width * height) ** 0.5,
        velocity=np.median(motion.velocity[cells], axis=0),
        colours=_colours(picture[ys + top, xs + left], ys * _BANDS // height),
        embedding=unit(masked_mean(on_patches, descriptors)),
        is_alone=instance.is_alone,
    )


def _colours(pixels: np.ndarray, bands: np.ndarray) -> np.ndarray:
    """Return the histogram of (n, 3) RGB pixels and the bands that they lie in. It sums to 1."""
    shape = (_BANDS, *[_COLOUR_LEVELS] * 3)
    bins = np.ravel_multi_index((bands, *_LEVEL_OF[pixels].T), shape)
    return (np.bincount(bins, minlength=np.prod(shape)) / len(bins)).astype(np.float32)
