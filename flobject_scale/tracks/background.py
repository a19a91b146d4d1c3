"""Background subtraction, for a camera that stays where it is. It may shake, and the light may change."""

from collections.abc import Sequence

import cv2
import numpy as np

from flobject_scale.vision.picture import grey, scaled

_MEDIAN_FRAMES = 15
_OBJECT_LEVEL = 0.35  # of objectness
_GROUND_LEVEL = 0.2
_LEAST_GROUND_FRAMES = 3
_REGISTERING_LINES = 240
_CORNERS = 150
_CORNER_QUALITY = 0.005  # of the best
_LEAST_CORNERS = 12
_LEAST_INLIER_SHARE = 0.6
_INLIER_PIXELS = 1.0
_MOST_SHAKE = 0.06  # of the short side, by which a corner of the picture may be from its usual place
_MOST_FAILURES = 0.2  # of the frames, that cannot be registered, as when a lorry hides the scene
_UNMOVED_PIXELS = 0.5
_LEAST_UNMOVED_SHARE = 0.22  # of the corners; traffic and its shadows may hide the rest
_LEAST_DIFFERENCE = 20  # levels, in any channel
_NOISE_MARGIN = 5  # times the median difference
_EDGE_SHARE = 0.25  # of the background's local range, which compression and a slight shift can change
_MOST_FOREGROUND = 0.5  # of a picture; with more, the background is not what that frame shows
_STEP = 7  # pixels between those that statistics are taken from


Shake = np.ndarray | None  # the (2, 3) similarity from a picture to the camera's usual view; None if it is that view


def foregrounds(
    pictures: Sequence[np.ndarray], shakes: Sequence[Shake], objectness: Sequence[np.ndarray] | None = None
) -> list[np.ndarray]:
    """Return where each RGB picture differs from their median, as uint8 masks.

    `objectness` has a grid for each picture. The median then leaves objects out wherever the ground is seen at all, so
    that a thing which stands for most of the time is still foreground.
    """
    chosen = _spread(len(pictures))
    steady = [_warped(pictures[number], shakes[number]) for number in chosen]
    if objectness is not None:
        steady = _without_objects(steady, np.array([objectness[number] for number in chosen]))
    background = _median(steady)
    edges = cv2.morphologyEx(grey(background), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    allowance = cv2.convertScaleAbs(edges, alpha=_EDGE_SHARE)
    masks = []
    for picture, shake in zip(pictures, shakes, strict=True):
        back = None if shake is None else cv2.invertAffineTransform(shake)
        masks.append(_foreground(picture, _warped(background, back), _warped(allowance, back)))
    return masks


def _foreground(picture: np.ndarray, background: np.ndarray, allowance: np.ndarray) -> np.ndarray:
    """Return the uint8 mask of the pixels that differ from the background by more than noise, light and `allowance`."""
    seen, usual = (each[::_STEP, ::_STEP].reshape(-1, 3).astype(np.float32) + 1 for each in (picture, background))
    gains = np.median(seen / usual, axis=0)
    noise = np.median(np.abs(seen - gains * usual))
    red, green, blue = cv2.split(cv2.absdiff(picture, cv2.transform(background, np.diag(gains))))
    difference = cv2.subtract(cv2.blur(cv2.max(cv2.max(red, green), blue), (3, 3)), allowance)
    mask = (difference > max(_LEAST_DIFFERENCE, int(_NOISE_MARGIN * noise))).view(np.uint8)
    mask = cv2.morphologyEx(mask, cv2.MORPH_OPEN, np.ones((3, 3), np.uint8))
    if cv2.countNonZero(mask) > _MOST_FOREGROUND * mask.size:
        return np.zeros_like(mask)
    return cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((5, 5), np.uint8))


def _without_objects(pictures: list[np.ndarray], objectness: np.ndarray) -> list[np.ndarray]:
    """Paint objects black and white in turn, so that a median passes over them. `objectness` is (n, rows, columns)."""
    is_object = objectness > _OBJECT_LEVEL
    is_object &= np.sum(objectness < _GROUND_LEVEL, axis=0) >= _LEAST_GROUND_FRAMES
    paints = np.uint8(255) * (np.cumsum(is_object, axis=0) % 2).astype(np.uint8)
    size = pictures[0].shape[1::-1]
    painted = []
    for picture, *grids in zip(pictures, is_object.view(np.uint8), paints, strict=True):
        mask, paint = (cv2.resize(grid, size, interpolation=cv2.INTER_NEAREST) for grid in grids)
        painted.append(cv2.copyTo(cv2.merge([paint] * 3), mask, picture.copy()))
    return painted


def shakes_of(pictures: Sequence[np.ndarray]) -> list[Shake] | None:
    """Return how the camera has shaken at each RGB picture, or None if it does more than shake."""
    scale = min(_REGISTERING_LINES / min(pictures[0].shape[:2]), 1)
    lumas = [scaled(grey(picture), scale) for picture in pictures]
    # The median has no corners of things that pass. It has those of one that waits, which an end may be free of.
    for reference in (_median([lumas[number] for number in _spread(len(lumas))]), lumas[0], lumas[-1]):
        if shakes := _shakes_against(reference, lumas):
            return [None if shake is None else shake / (1, 1, scale) for shake in shakes]
    return None


def _shakes_against(reference: np.ndarray, lumas: list[np.ndarray]) -> list[Shake] | None:
    """Return how each grey picture lies against a reference, or None if too many do not show its view."""
    corners = cv2.goodFeaturesToTrack(reference, _CORNERS, _CORNER_QUALITY, min(reference.shape) / 16)
    if corners is None or len(corners) < _LEAST_CORNERS:
        return [None] * len(lumas)  # in so plain a scene, the camera's motion changes nothing either
    shakes: list[Shake] = []
    failures = 0
    for luma in lumas:
        levelled = cv2.convertScaleAbs(luma, alpha=np.median((reference[::_STEP] + 1.0) / (luma[::_STEP] + 1.0)))
        moved, _, _ = cv2.calcOpticalFlowPyrLK(reference, levelled, corners, None, winSize=(15, 15), maxLevel=1)
        is_unmoved = np.mean(np.linalg.norm(moved - corners, axis=2) < _UNMOVED_PIXELS) >= _LEAST_UNMOVED_SHARE
        shake = None if is_unmoved else _shake(corners, moved, reference.shape)
        failures += not is_unmoved and shake is None
        if failures > _MOST_FAILURES * len(lumas):
            return None
        shakes.append(shake)
    return shakes


def _shake(corners: np.ndarray, moved: np.ndarray, shape: tuple[int, ...]) -> np.ndarray | None:
    """Return the small (2, 3) similarity that takes most of the moved corners back, or None if there is none."""
    transform, is_inlier = cv2.estimateAffinePartial2D(moved, corners, ransacReprojThreshold=_INLIER_PIXELS)
    if transform is None or is_inlier.mean() < _LEAST_INLIER_SHARE:
        return None
    height, width = shape
    extremes = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]])
    shifts = extremes @ transform.T - extremes[:, :2]
    return transform if np.abs(shifts).max() < _MOST_SHAKE * min(shape) else None


def _spread(count: int) -> np.ndarray:
    """Return the numbers of the frames, out of so many, that a median is taken of."""
    return np.unique(np.linspace(0, count - 1, _MEDIAN_FRAMES).round().astype(int))


def _warped(picture: np.ndarray, transform: Shake) -> np.ndarray:
    if transform is None:
        return picture
    return cv2.warpAffine(picture, transform, picture.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


def _median(pictures: list[np.ndarray]) -> np.ndarray:
    """Return the median of each pixel and channel. A sorting network is thirty times as fast as `np.median`."""
    pictures = list(pictures)
    for round_number in range(len(pictures)):  # an odd-even transposition sort
        for low in range(round_number % 2, len(pictures) - 1, 2):
            pair = pictures[low], pictures[low + 1]
            pictures[low : low + 2] = cv2.min(*pair), cv2.max(*pair)
    return pictures[len(pictures) // 2]
