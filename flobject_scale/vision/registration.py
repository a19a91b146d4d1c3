"""Whether two pictures show one view, and how one lies in the other: by keypoints, and then by all their detail."""

from functools import cache, cached_property
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, grey, resized, working_shape

GRID = (96, 56)  # the width and height at which detail is compared, whatever the pictures' shapes
MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
TURN_BACK = np.array([[0.0, -1, 1], [1, 0, 0], [0, 0, 1]])  # from a picture turned a quarter anticlockwise

_KEYPOINT_SIDE, _KEYPOINTS = 192, 400
_RATIO, _INLIER_PIXELS, _LEAST_INLIERS = 0.85, 4.0, 8
_SCALES = (0.3, 3.3)
_LEAST_OVERLAP = 0.2  # of each picture
_BLOCK = 8
_FAINT = 5.0  # grey levels of detail that count for half
_MATCHED, _MATCHED_ON_PAPER = 0.45, 0.8  # the correlation of two blocks; any two lines of writing are much alike
_PLAIN, _PAPER = 0.001, 0.2  # the mean square of a block that has no detail, and the share of those
_LEAST_TEXTURE = 6  # blocks' worth
_OUTRIGHT, _ROUGHLY = 0.8, 0.35  # agreements


class Registration(NamedTuple):
    view: np.ndarray  # 3 x 3, from fractions of the stored frame as shown to fractions of the query
    agreement: float
    inliers: int  # of its keypoints; none were needed if it agrees outright


class GreyImage:
    """A picture in grey, and the box of its whole frame that it shows."""

    def __init__(self, picture: np.ndarray, box: Box = Box()) -> None:  # noqa: B008
        self.luma, self.box = grey(picture), box

    @cached_property
    def keypoints(self) -> tuple[np.ndarray, np.ndarray | None]:
        return _keypoints(self._equalised)

    @cached_property
    def mirrored_keypoints(self) -> tuple[np.ndarray, np.ndarray | None]:
        return _keypoints(cv2.flip(self._equalised, 1))

    @cached_property
    def shape(self) -> tuple[int, int]:
        return working_shape(self.luma.shape[1], self.luma.shape[0], _KEYPOINT_SIDE)

    @cached_property
    def _equalised(self) -> np.ndarray:
        """Writing has more contrast than any scene, and would take all the keypoints."""
        return cv2.convertScaleAbs(_normalised(resized(self.luma, *self.shape), 15), alpha=48, beta=128)


def register(query: GreyImage, stored: GreyImage) -> Registration | None:
    """Return how a stored picture lies in a query, if they roughly agree that way. It may be mirrored."""
    found = []
    for mirror in (np.eye(3), MIRROR):
        found.append(_judged(query, stored, mirror, 0))
        if found[-1].agreement > _OUTRIGHT:
            return found[-1]
    found = [each for each in found if each.agreement > 2 * _ROUGHLY]
    for mirror, keypoints in ((np.eye(3), query.keypoints), (MIRROR, query.mirrored_keypoints)):
        matrix, inliers = _similarity(stored.keypoints, keypoints)
        if inliers >= _LEAST_INLIERS:
            in_fractions = np.diag([*np.reciprocal(query.shape, dtype=float), 1]) @ matrix @ np.diag([*stored.shape, 1])
            found.append(_judged(query, stored, mirror @ in_fractions, inliers))
    return max((each for each in found if each.agreement > _ROUGHLY), key=lambda each: each.agreement, default=None)


def from_box(box: Box) -> np.ndarray:
    """Return the map from fractions of a box to fractions of the whole."""
    return np.array([[box.right - box.left, 0, box.left], [0, box.bottom - box.top, box.top], [0, 0, 1]])


def overlap(view: np.ndarray, query: Box, stored: Box) -> Box | None:
    """Return the part of a stored box that a query's box shows too, unless that is little of either."""
    corners = np.linalg.solve(view, from_box(query) @ [[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])
    (_, left, right, _), (_, top, bottom, _) = np.sort(corners[:2], axis=1)  # the inner two, if it is turned
    box = Box(max(left, stored.left), max(top, stored.top), min(right, stored.right), min(bottom, stored.bottom))
    return box if box.area > _LEAST_OVERLAP * max(stored.area, Box(left, top, right, bottom).area) else None


def mapped_box(view: np.ndarray, box: Box) -> Box:
    """Return the bounds of where a view puts a box."""
    corners = view @ from_box(box) @ [[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]]
    return Box(*corners[:2].min(axis=1).tolist(), *corners[:2].max(axis=1).tolist())


def detail(luma: np.ndarray, box: Box, wanted: np.ndarray) -> np.ndarray:
    """Return a picture's local contrast on the grid, which `wanted` maps into the frame that it shows a box of."""
    (height, width), fine = luma.shape, (2 * GRID[0], 2 * GRID[1])
    in_pixels = (
        np.diag([width, height, 1]) @ np.linalg.solve(from_box(box), wanted) @ np.diag([1 / fine[0], 1 / fine[1], 1])
    )
    in_pixels[:2, 2] += in_pixels[:2, :2].sum(axis=1) / 2 - 0.5  # between pixels' middles
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(luma, in_pixels[:2], fine, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _normalised(cv2.blur(cv2.resize(warped, GRID, interpolation=cv2.INTER_AREA), (2, 2)), 9)


def agreement(query: np.ndarray, stored: np.ndarray) -> float | None:
    """Return the share of two details' textured blocks that correlate, or None if both are nearly plain.

    What only the query has counts for half, as it may be a caption.
    """
    first, second, both = (blocks_of(a * b) for a, b in ((query, query), (stored, stored), (query, stored)))
    weights = np.maximum((4 * second).clip(max=1), (4 * first).clip(max=1) / 2) * _centred()
    if weights.sum() < _LEAST_TEXTURE:
        return None
    least = _MATCHED_ON_PAPER if is_on_paper(stored) else _MATCHED
    return float(weights[both > least * np.sqrt(first * second) + 0.003].sum() / weights.sum())


def is_on_paper(detail: np.ndarray) -> bool:
    """Whether much of a picture is quite plain, as a slide is. Those of one template differ in little."""
    return bool(np.mean(blocks_of(detail * detail) < _PLAIN) > _PAPER)


def unit(details: np.ndarray) -> np.ndarray:
    """Return them flat and of unit length. A plain one stays short, and so correlates with nothing."""
    flat = details.reshape(len(details), -1)
    return flat / np.sqrt(np.einsum("ij,ij->i", flat, flat) + 0.002 * flat.shape[1])[:, None]


def blocks_of(values: np.ndarray) -> np.ndarray:
    return cv2.resize(values, (GRID[0] // _BLOCK, GRID[1] // _BLOCK), interpolation=cv2.INTER_AREA)


@cache
def _centred() -> np.ndarray:
    """Weights for the blocks. Unrelated footage of one channel shares its edges."""
    weights = np.full((GRID[1] // _BLOCK, GRID[0] // _BLOCK), 0.5)
    weights[1:-2, 1:-1] = 1
    return weights


def _judged(query: GreyImage, stored: GreyImage, between_boxes: np.ndarray, inliers: int) -> Registration:
    view = from_box(query.box) @ between_boxes @ np.linalg.inv(from_box(stored.box))
    if not (shared := overlap(view, query.box, stored.box)):
        return Registration(view, 0, inliers)
    pair = detail(query.luma, query.box, view @ from_box(shared)), detail(stored.luma, stored.box, from_box(shared))
    return Registration(view, agreement(*pair) or 0, inliers)


def _normalised(luma: np.ndarray, reach: int) -> np.ndarray:
    values = luma.astype(np.float32)
    values -= cv2.blur(values, (reach, reach))
    return values / cv2.sqrt(cv2.blur(values * values, (reach, reach)) + _FAINT**2)


def _keypoints(picture: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    detector = cv2.ORB.create(_KEYPOINTS, nlevels=5, edgeThreshold=12, patchSize=23, fastThreshold=15)
    points, descriptors = detector.detectAndCompute(picture, None)
    return np.reshape(cv2.KeyPoint.convert(points), (-1, 2)) + 0.5, descriptors


def _similarity(first: tuple, second: tuple) -> tuple[np.ndarray, int]:
    """Return the similarity that carries most matched keypoints from the first to the second, and how many places."""
    if min(len(first[0]), len(second[0])) < _LEAST_INLIERS:
        return np.eye(3), 0
    distances, nearest = cv2.batchDistance(first[1], second[1], cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2)
    is_clear = distances[:, 0] < _RATIO * distances[:, 1]
    here, there = first[0][is_clear], second[0][nearest[is_clear, 0]]
    if len(here) < _LEAST_INLIERS:
        return np.eye(3), 0
    matrix, is_inlier = cv2.estimateAffinePartial2D(here, there, ransacReprojThreshold=_INLIER_PIXELS, maxIters=600)
    if (
        matrix is None
        or not _SCALES[0] < np.hypot(*matrix[0, :2]) < _SCALES[1]
        or abs(matrix[0, 1]) > 0.4 * matrix[0, 0]
    ):
        return np.eye(3), 0
    places = np.unique((there[is_inlier.ravel() > 0] // 6) @ (1, 1000))  # one corner is found at several scales
    return np.vstack([matrix, (0, 0, 1)]), len(places)
