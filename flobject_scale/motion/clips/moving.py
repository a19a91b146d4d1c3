"""The clip in which a picture's own objects move over a filled-in background."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.media.drawing import at_viewing_size
from flobject_scale.motion.clips import FRAMES
from flobject_scale.motion.clips.inpainting import inpainted
from flobject_scale.motion.clips.layers import Layer, grown, transformed
from flobject_scale.motion.clips.outlines import refined_figure, with_rim
from flobject_scale.motion.clips.paths import Path, camera_path, path_of
from flobject_scale.motion.clips.shadows import shadow_layer, shadow_of
from flobject_scale.motion.prediction import ObjectMotion, Prediction
from flobject_scale.motion.resizing import for_image

_LEAST_SHARE = 0.3  # of a region of touching objects, that must move for all of it to move
_LARGEST_SCRAP = 0.003  # of the picture. A smaller piece of the figure goes with the nearest moving object,
_REACH = 0.03  # if that is within this share of the long side
_FRINGE = 0.007  # of the long side. So much around an object is filled too, as it has some of the object's colour
_LEAST_SIDE = 16  # pixels, of a picture that has room for an outline
_FADE_FRAMES = 6  # in which the fringe turns from the picture's into the filled one
_EASING_FRAMES = 8  # in which things get up to speed
_LEAST_TRAVEL = 0.01  # of the long side, under which a thing stays where it is


class _Thing(NamedTuple):
    """One object, or several that touch."""

    mask: np.ndarray
    path: Path | None  # None if it stays


def first_with_movement(prediction: Prediction) -> int | None:
    """Return the number of the likeliest field in which some object moves enough to see, or None."""
    numbers = range(len(prediction.fields))
    return next((number for number in numbers if any(visible_motions(prediction, number))), None)


def clip_of(prediction: Prediction, number: int) -> Iterator[np.ndarray] | None:
    """Return the RGB frames in which a prediction's objects move as one of its fields says, without any black bars.

    Return None if none of them moves, or if they cannot be cut out cleanly.
    """
    shown = for_image(prediction, at_viewing_size(prediction.image))
    still = np.ascontiguousarray(shown.framing.box.of(shown.image))
    instances = np.ascontiguousarray(shown.framing.box.of(shown.instances))
    motions = visible_motions(shown, number)
    moves = np.array([False, *map(bool, motions)])[instances]
    if not (moves.any() and prediction.analyzer) or min(instances.shape) < _LEAST_SIDE:
        return None
    figure = refined_figure(still, instances > 0, moves, prediction.analyzer)
    return animated(still, instances, figure.mask, motions) if figure.is_clear else None


def visible_motions(prediction: Prediction, number: int) -> list[ObjectMotion | None]:
    """Return each object's motion in a field, or None for one that would hardly leave its place in a clip."""
    least = _LEAST_TRAVEL * max(prediction.image.shape) / FRAMES
    return [
        motion if motion and np.hypot(*motion.velocity) + abs(motion.growth) * max(region.box[2:]) >= least else None
        for region, motion in zip(prediction.objects, prediction.fields[number].objects, strict=True)
    ]


def animated(
    still: np.ndarray, instances: np.ndarray, figure: np.ndarray, motions: Sequence[ObjectMotion | None]
) -> Iterator[np.ndarray] | None:
    """Return RGB frames in which a still's objects move, or None if each one that moves is part of a thing that stays.

    `instances` is (height, width), and n on the object that has the nth of the `motions`. `figure` is the fine mask of
    all objects, along which they are cut out.
    """
    things = sorted(_things(instances, figure, motions), key=lambda thing: _foot(thing.mask))
    return _frames(still, things) if any(thing.path for thing in things) else None


def _frames(still: np.ndarray, things: Sequence[_Thing]) -> Iterator[np.ndarray]:
    """Yield the still, and then the frames in which its things follow their paths. The farthest thing comes first."""
    background, shadows = _background(still, things)
    layers = [*shadows, *((Layer.cut_out(still, thing.mask), thing.path) for thing in things)]
    camera = camera_path([thing.path for thing in things if thing.path], still.shape)

    def frame_at(progress: float, backdrop: np.ndarray) -> np.ndarray:
        zoom, pan = camera.at(progress)
        frame = backdrop.copy() if zoom == 1 else transformed(backdrop, zoom, pan, still.shape[1::-1])
        for layer, path in layers:
            scale, shift = path.at(progress) if path else (1, np.zeros(2))
            layer.draw(frame, zoom * scale, zoom * shift + pan)
        return frame

    yield still
    missing = cv2.subtract(still, frame_at(0, background), dtype=cv2.CV_16S)
    speeds = np.minimum(np.arange(1, FRAMES) / _EASING_FRAMES, 1)
    for number, progress in enumerate(speeds.cumsum() / speeds.sum(), 1):
        fade = 1 - number / _FADE_FRAMES
        backdrop = cv2.addWeighted(background, 1, missing, fade, 0, dtype=cv2.CV_8U) if fade > 0 else background
        yield frame_at(progress, backdrop)


def _things(instances: np.ndarray, figure: np.ndarray, motions: Sequence[ObjectMotion | None]) -> list[_Thing]:
    """Divide the figure into the things that move as one. Touching objects do, as each hides a part of the other."""
    count, regions, stats, _ = cv2.connectedComponentsWithStats(figure.view(np.uint8))
    is_scrap = stats[:, cv2.CC_STAT_AREA] < _LARGEST_SCRAP * figure.size
    is_moving = np.array([False, *map(bool, motions)])
    nearest = _nearest_objects(instances * is_moving[instances])
    instances = np.where(is_scrap[regions] & (nearest > 0), nearest, instances)  # such as a tail's end, or a shadow
    objects = len(motions) + 1
    shared = np.bincount(regions[figure] * objects + instances[figure], minlength=count * objects).reshape(count, -1)
    shared[:, 0] = 0  # (regions, objects): the pixels that they have in common
    moving = shared * is_moving
    moves = moving.sum(axis=1) > _LEAST_SHARE * shared.sum(axis=1)
    leaders = np.where(moves, moving.argmax(axis=1), -shared.argmax(axis=1))  # negative for those that stay

    things = []
    for leader in np.unique(leaders[leaders != 0]).tolist():
        mask = (leaders == leader)[regions]
        motion = motions[leader - 1] if leader > 0 else None
        things.append(_Thing(mask, path_of(mask, np.array(motion.velocity), motion.growth) if motion else None))
    return things


def _nearest_objects(instances: np.ndarray) -> np.ndarray:
    """Return for each pixel the number of the nearest object, or 0 if none is near."""
    if not instances.any():
        return instances
    is_free = (instances == 0).view(np.uint8)
    distances, labels = cv2.distanceTransformWithLabels(is_free, cv2.DIST_L2, 3, labelType=cv2.DIST_LABEL_PIXEL)
    return instances[instances > 0][labels - 1] * (distances <= _REACH * max(instances.shape))


def _background(still: np.ndarray, things: Sequence[_Thing]) -> tuple[np.ndarray, list[tuple[Layer, Path | None]]]:
    """Return the still without its moving things and their shadows, and each shadow's layer with its path."""
    figure = np.zeros(still.shape[:2], bool)
    hole = np.zeros_like(figure)
    uncovered = np.zeros_like(figure)
    for thing in things:
        figure |= thing.mask
    fringe = _FRINGE * max(still.shape)
    shadows = []
    for mask, path in things:
        if path:
            shadow = shadow_of(still, mask, figure)
            own_hole = grown(with_rim(mask, still), fringe) | shadow  # the fill would spread any speck that is left
            hole |= own_hole
            uncovered |= own_hole & ~path.always_covers(mask)
            if shadow.any():
                shadows.append((shadow, path))
    background = inpainted(still, hole, wanted=uncovered, avoided=grown(figure, fringe))
    return background, [(shadow_layer(still, background, shadow, figure), path) for shadow, path in shadows]


def _foot(mask: np.ndarray) -> int:
    """Return the row under a mask. Of two things on the ground, the one that reaches lower is nearer."""
    _, y, _, height = cv2.boundingRect(mask.view(np.uint8))
    return y + height
