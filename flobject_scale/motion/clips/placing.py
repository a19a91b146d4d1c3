"""Where in a picture another scene's thing can go, and at what size."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.motion.clips.candidates import Candidate
from flobject_scale.motion.clips.grounds import Scene, ground_of
from flobject_scale.vision.boxes import areas, feet, intersections
from flobject_scale.vision.picture import resized

_LEAST_LIKENESS = 0.46  # between the thing's ground and the picture's
_STEP = 6  # pixels between the places that are tried
_MOMENTS = 7  # of the path, at which the ground is tested
_FOOTHOLDS = (-0.35, 0, 0.35)  # in the thing's widths from its middle
_LEAST_GROUND = 0.12  # of a row, that must be ground for the ground to reach so far
_HORIZON_GAP = 0.1  # of the height: the horizon is taken to be so far above the ground's far end
_LOWEST_HORIZON = 0.45  # of the height. Ground that ends lower is more likely hidden, as by a wall
_FAR_LIKENESS = 0.4  # ground looks less alike with distance
_LEAST_DEPTH = 0.1  # of the height, from the horizon down to a foot
_MOST_DISAGREEMENT = 2.2  # between two estimates of a size
_LIKE_COSINE = 0.45  # from which one of the picture's objects is of the thing's kind, and so gives its size
_LEAST_HEIGHT = 0.12  # of the picture's
_MOST_ZOOM = 1.5  # of the stored frame's pixels, in the working picture
_MOST_OVERLAP = 0.25  # of the thing's box, with those of the picture's objects, halfway through the clip
_OVERLAP_COST = 0.3  # for all of its box, all the time
_MOST_ROW_CHANGE = 0.3  # of the height, between where it stood and where it stands
_ROW_COST = 0.25  # for standing a whole picture's height from where it stood
_OFF_CENTRE_COST = 0.1


class Placement(NamedTuple):
    """A point p of the candidate's frame goes to `scale * p + shift` in the working picture."""

    scale: float
    shift: np.ndarray  # (2,) x and y
    fit: float  # the likeness of the ground, less the costs of the place


def placement_for(scene: Scene, candidate: Candidate, travel: np.ndarray) -> Placement | None:
    """Return the best place for a candidate in a scene, or None if it has no stretch of such ground with room on it.

    `travel` is (n, 2): how far the thing's foot is in each frame from where it is in its stored frame.
    """
    size = np.array(scene.instances.shape[::-1])
    box = np.array(cv2.boundingRect(candidate.mask.view(np.uint8)))
    own_foot = feet(box)
    ground = ground_of(candidate.mask)
    likeness = resized(scene.likeness(candidate.scene, ground), size[0], size[1], cv2.INTER_LINEAR)
    if likeness.max() < _LEAST_LIKENESS:
        return None

    # Arrays are now by place, then by moment, and then by foothold. A place is where the foot is halfway.
    places = np.stack(np.meshgrid(*(np.arange(0, side, _STEP) for side in size)), axis=2).reshape(-1, 2)
    moments = travel[np.linspace(0, len(travel) - 1, _MOMENTS).round().astype(int)]
    halfway = moments[_MOMENTS // 2]
    scales = _scales(scene, candidate, likeness, places[:, 1] / size[1])
    if scales is None:
        return None
    paths = places[:, None] + scales[:, None, None] * (moments - halfway)
    extents = np.broadcast_to(scales[:, None, None] * box[2:], paths.shape)
    boxes = np.concatenate([paths - extents * (0.5, 1), extents], axis=2)

    footholds = paths[:, :, None] + extents[:, :, None] * np.column_stack([_FOOTHOLDS, np.zeros(len(_FOOTHOLDS))])
    is_in_view = ((footholds >= 0) & (footholds < size)).all(axis=3)
    columns, rows = np.moveaxis(footholds.clip(0, size - 1).astype(int), 3, 0)
    is_hidden = scene.instances[rows, columns] > 0
    is_hidden[:, _MOMENTS // 2] = False  # it may pass behind an object, but must be seen on its ground
    underfoot = np.ma.masked_array(likeness[rows, columns], ~is_in_view | is_hidden)
    ground_fit = ((underfoot.mean(axis=(1, 2)) + underfoot.mean(axis=2).min(axis=1)) / 2).filled(0)

    own_boxes = np.array([region.box for region in scene.objects], float).reshape(-1, 4)
    overlaps = intersections(boxes.reshape(-1, 4), own_boxes).sum(axis=1).reshape(-1, _MOMENTS) / areas(boxes)
    middle = boxes[:, _MOMENTS // 2]
    row_changes = np.abs(places[:, 1] / size[1] - own_foot[1] / len(candidate.mask))
    is_possible = (
        (ground_fit >= _LEAST_LIKENESS)
        & (middle[:, :2] >= 0).all(axis=1)
        & (middle[:, :2] + middle[:, 2:] < size).all(axis=1)
        & (middle[:, 3] >= _LEAST_HEIGHT * size[1])
        & (row_changes <= _MOST_ROW_CHANGE)
        & (scales <= _MOST_ZOOM)
        & (overlaps[:, _MOMENTS // 2] <= _MOST_OVERLAP)
    )
    if not is_possible.any():
        return None
    fits = ground_fit - _OVERLAP_COST * overlaps.mean(axis=1) - _ROW_COST * row_changes
    fits -= _OFF_CENTRE_COST * np.abs(places[:, 0] / size[0] - 0.5)
    best = np.argmax(np.where(is_possible, fits, -np.inf))
    return Placement(float(scales[best]), places[best] - scales[best] * (own_foot + halfway), float(fits[best]))


def _scales(scene: Scene, candidate: Candidate, likeness: np.ndarray, rows: np.ndarray) -> np.ndarray | None:
    """Return the candidate's scale if it stands on each of some rows, which are shares of the scene's height.

    A thing's size is in proportion to its foot's distance below the horizon. The measure is a like object of the scene.
    Without one, it is the size that the thing had in its own frame, and any other object must roughly agree with that.
    Return None if it does not, as for a bear beside a squirrel.
    """
    _, top, _, height = cv2.boundingRect(candidate.mask.view(np.uint8))
    own_horizon = _horizon(candidate.scene.likeness(candidate.scene, ground_of(candidate.mask)))
    own_depth = max((top + height) / len(candidate.mask) - own_horizon, _LEAST_DEPTH)
    horizon = _horizon(likeness)
    depths = np.maximum(rows - horizon, _LEAST_DEPTH)
    by_frame = len(likeness) / len(candidate.mask) / own_depth  # the scale at a depth of 1
    if not (scene.objects and scene.has_tokens):
        return by_frame * depths

    embedding = candidate.scene.embedding(candidate.mask)
    cosines = [scene.embedding(scene.instances == number + 1) @ embedding for number in range(len(scene.objects))]
    is_like = max(cosines) >= _LIKE_COSINE
    _, other_top, _, other_height = scene.objects[np.argmax(cosines) if is_like else 0].box
    by_object = other_height / height / max((other_top + other_height) / len(likeness) - horizon, _LEAST_DEPTH)
    if is_like:
        return by_object * depths
    if max(by_object / by_frame, by_frame / by_object) > _MOST_DISAGREEMENT:
        return None
    return (by_object * by_frame) ** 0.5 * depths


def _horizon(likeness: np.ndarray) -> float:
    """Estimate the horizon's row, as a share of the height, from a map of how much each place is like the ground."""
    has_ground = (likeness >= _FAR_LIKENESS).mean(axis=1) >= _LEAST_GROUND
    return min(float(has_ground.argmax() / len(likeness) - _HORIZON_GAP), _LOWEST_HORIZON)
