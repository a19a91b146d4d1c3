"""Whether two pictures show one view, and how one lies in the other: by keypoints, and then by all their detail.

A map is a 3 x 3 affine matrix on points (x, y, 1), where x and y are fractions of a width and a height.
A *view* is the map from a stored frame to a query. *Detail* is a (56, 96) float32 image of local contrast.
"""

from functools import cache, cached_property
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.vision.picture import Box, grey, resized, working_size

GRID = (96, 56)  # the width and height at which detail is compared, whatever the pictures' shapes
MIRROR = np.array([[-1.0, 0, 1], [0, 1, 0], [0, 0, 1]])
TURN_BACK = np.array([[0.0, -1, 1], [1, 0, 0], [0, 0, 1]])  # from a picture turned a quarter anticlockwise

_CORNERS = np.array([[0, 1, 0, 1], [0, 0, 1, 1], [1, 1, 1, 1]])  # of the unit square, as columns
_KEYPOINT_SIDE = 192  # the short side at which keypoints are found
_KEYPOINTS = 400
_RATIO = 0.85  # of Lowe's test: the nearest descriptor's distance over the second nearest's
_INLIER_PIXELS = 4.0
_LEAST_INLIERS = 8
_SAME_PLACE_PIXELS = 6
_SCALES = (0.3, 3.3)  # the least and the most
_MOST_TILT = 0.4  # the tangent of the angle
_LEAST_OVERLAP = 0.2  # of each picture
_BLOCK = 8  # pixels of detail a side
_FAINT = 5.0  # grey levels of detail that count for half
_MATCHED, _MATCHED_ON_PAPER = 0.45, 0.8  # the correlation of two blocks; any two lines of writing are much alike
_PLAIN = 0.001  # the mean square of a block that has no detail
_PAPER = 0.2  # the share of plain blocks from which a picture is like a slide
_LEAST_TEXTURE = 6  # blocks' worth
_FULL_TEXTURE = 0.25  # the mean square from which a block has its full weight
_CHANCE_PRODUCT = 0.003  # the mean product that two nearly plain blocks can reach by chance
_CERTAIN_AGREEMENT, _LEAST_AGREEMENT = 0.8, 0.35  # agreements


class Registration(NamedTuple):
    """How a stored frame lies in a query, and how well they agree that way."""

    view: np.ndarray  # 3 x 3, from fractions of the stored frame as shown to fractions of the query
    agreement: float
    inliers: int  # of its keypoints; none were needed if it agrees outright


class Keypoints(NamedTuple):
    """A picture's ORB features."""

    points: np.ndarray  # (n, 2): x and y in pixels
    descriptors: np.ndarray | None  # (n, 32) uint8; None if there are no points


class GreyImage:
    """A picture in grey, and the box of its whole frame that it shows."""

    def __init__(self, picture: np.ndarray, box: Box = Box()) -> None:  # noqa: B008
        self.luma = grey(picture)
        self.box = box
        # Not cached properties, which Python 3.11 computes for one thread at a time.
        self._keypoints = dict[bool, Keypoints]()

    def keypoints(self, *, is_mirrored: bool = False) -> Keypoints:
        """Return the keypoints of the picture, or of its mirror image. Each are found once."""
        if is_mirrored not in self._keypoints:
            luma = cv2.flip(self._equalised, 1) if is_mirrored else self._equalised
            self._keypoints[is_mirrored] = _orb_keypoints(luma)
        return self._keypoints[is_mirrored]

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The width and height at which its keypoints are found."""
        return working_size(self.luma.shape[1], self.luma.shape[0], _KEYPOINT_SIDE)

    @cached_property
    def _equalised(self) -> np.ndarray:
        """The picture at `shape` with even local contrast, as uint8. Writing would otherwise take all keypoints."""
        return cv2.convertScaleAbs(_local_contrast(resized(self.luma, *self.shape), 15), alpha=48, beta=128)


def register(query: GreyImage, stored: GreyImage) -> Registration | None:
    """Return how a stored picture lies in a query, if they roughly agree that way. It may be mirrored.

    The two whole pictures are compared first. Unless that settles it, a transform is also fitted to their keypoints,
    and the candidate with the best agreement wins.
    """
    candidates = []
    # Most copies show the whole picture, and need no keypoints.
    for mirror in (np.eye(3), MIRROR):
        whole = _scored_registration(query, stored, mirror, inliers=0)
        if whole.agreement > _CERTAIN_AGREEMENT:
            return whole
        if whole.agreement > 2 * _LEAST_AGREEMENT:  # with no keypoints to support it, it must agree better
            candidates.append(whole)
    for mirror, keypoints in ((np.eye(3), query.keypoints()), (MIRROR, query.keypoints(is_mirrored=True))):
        in_pixels, inliers = _fit_similarity(stored.keypoints(), keypoints)
        if inliers >= _LEAST_INLIERS:
            to_fractions = np.diag([*np.reciprocal(query.shape, dtype=float), 1])
            in_fractions = to_fractions @ in_pixels @ np.diag([*stored.shape, 1])
            fitted = _scored_registration(query, stored, mirror @ in_fractions, inliers)
            if fitted.agreement > _LEAST_AGREEMENT:
                candidates.append(fitted)
    return max(candidates, key=lambda registration: registration.agreement, default=None)


def from_box(box: Box) -> np.ndarray:
    """Return the 3 x 3 map from fractions of a box to fractions of the whole."""
    return np.array([[box.right - box.left, 0, box.left], [0, box.bottom - box.top, box.top], [0, 0, 1]])


def overlap(view: np.ndarray, query: Box, stored: Box) -> Box | None:
    """Return the part of a stored box that a query's box shows too, or None if that is little of either.

    `view` is the 3 x 3 map from the stored frame to the query. Each box is in fractions of its own frame, and the
    result in those of the stored frame.
    """
    corners = np.linalg.solve(view, from_box(query) @ _CORNERS)  # the query's, in the stored frame
    # If the view is tilted, the inner two corners along each axis bound what is surely shown.
    _, left, right, _ = np.sort(corners[0])
    _, top, bottom, _ = np.sort(corners[1])
    shown = Box(left, top, right, bottom)
    shared = Box(max(left, stored.left), max(top, stored.top), min(right, stored.right), min(bottom, stored.bottom))
    return shared if shared.area > _LEAST_OVERLAP * max(stored.area, shown.area) else None


def mapped_box(view: np.ndarray, box: Box) -> Box:
    """Return the bounding box of a box's corners under a map."""
    corners = view @ from_box(box) @ _CORNERS
    return Box(*corners[:2].min(axis=1).tolist(), *corners[:2].max(axis=1).tolist())


def detail(luma: np.ndarray, box: Box, grid_to_frame: np.ndarray) -> np.ndarray:
    """Resample a part of a frame to the grid, and return its local contrast, (56, 96) float32.

    Args:
        luma: a grey picture, which shows `box` of the frame.
        grid_to_frame: the map from fractions of the grid to fractions of the frame.
    """
    height, width = luma.shape
    double_grid = (2 * GRID[0], 2 * GRID[1])  # warping does not filter, so warp at twice the size and then halve
    in_fractions = np.linalg.solve(from_box(box), grid_to_frame)
    in_pixels = np.diag([width, height, 1]) @ in_fractions @ np.diag([1 / double_grid[0], 1 / double_grid[1], 1])
    # So far coordinates count from the picture's corner. OpenCV's count from the middle of the first pixel.
    in_pixels[:2, 2] += in_pixels[:2, :2].sum(axis=1) / 2 - 0.5
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    warped = cv2.warpAffine(luma, in_pixels[:2], double_grid, flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _local_contrast(cv2.blur(cv2.resize(warped, GRID, interpolation=cv2.INTER_AREA), (2, 2)), window=9)


def agreement(query: np.ndarray, stored: np.ndarray) -> float | None:
    """Return the share of textured blocks in which two `detail` images correlate, or None if both are nearly plain.

    Texture that only the query has counts for half, as it may be a caption.
    """
    query_energy = blocks_of(query * query)
    stored_energy = blocks_of(stored * stored)
    query_texture = (query_energy / _FULL_TEXTURE).clip(max=1)
    stored_texture = (stored_energy / _FULL_TEXTURE).clip(max=1)
    weights = np.maximum(stored_texture, query_texture / 2) * _centre_weights()
    if weights.sum() < _LEAST_TEXTURE:
        return None
    # Blocks of a slide or a page must correlate more, since any two lines of writing are much alike.
    least_correlation = _MATCHED_ON_PAPER if is_on_paper(stored) else _MATCHED
    is_matched = blocks_of(query * stored) > least_correlation * np.sqrt(query_energy * stored_energy) + _CHANCE_PRODUCT
    return float(weights[is_matched].sum() / weights.sum())


def is_on_paper(detail: np.ndarray) -> bool:
    """Tell whether much of a `detail` image is quite plain, as a slide is. Slides of one template differ in little."""
    return bool(np.mean(blocks_of(detail * detail) < _PLAIN) > _PAPER)


def unit(details: np.ndarray) -> np.ndarray:
    """Flatten n `detail` images to (n, d) unit vectors. A plain one stays short, and so correlates with nothing."""
    flat = details.reshape(len(details), -1)
    return flat / np.sqrt(np.einsum("ij,ij->i", flat, flat) + 0.002 * flat.shape[1])[:, None]


def blocks_of(values: np.ndarray) -> np.ndarray:
    """Return the (7, 12) means of the 8 x 8 blocks of a (56, 96) image."""
    return cv2.resize(values, (GRID[0] // _BLOCK, GRID[1] // _BLOCK), interpolation=cv2.INTER_AREA)


@cache
def _centre_weights() -> np.ndarray:
    """Return (7, 12) weights for the blocks: half at the edges, which unrelated footage of one channel shares."""
    weights = np.full((GRID[1] // _BLOCK, GRID[0] // _BLOCK), 0.5)
    weights[1:-2, 1:-1] = 1
    return weights


def _scored_registration(query: GreyImage, stored: GreyImage, between_boxes: np.ndarray, inliers: int) -> Registration:
    """Turn a map from the stored picture's box to the query's into a view, and measure the `agreement` under it."""
    view = from_box(query.box) @ between_boxes @ np.linalg.inv(from_box(stored.box))
    shared = overlap(view, query.box, stored.box)
    if shared is None:
        return Registration(view, 0, inliers)
    query_detail = detail(query.luma, query.box, view @ from_box(shared))
    stored_detail = detail(stored.luma, stored.box, from_box(shared))
    return Registration(view, agreement(query_detail, stored_detail) or 0, inliers)


def _local_contrast(luma: np.ndarray, window: int) -> np.ndarray:
    """Subtract the mean of a square window around each pixel, and divide by the deviation there. Returns float32."""
    values = luma.astype(np.float32)
    values -= cv2.blur(values, (window, window))
    return values / cv2.sqrt(cv2.blur(values * values, (window, window)) + _FAINT**2)


def _orb_keypoints(luma: np.ndarray) -> Keypoints:
    """Detect and describe ORB keypoints. Their coordinates count from the picture's corner, not a pixel's middle."""
    detector = cv2.ORB.create(_KEYPOINTS, nlevels=5, edgeThreshold=12, patchSize=23, fastThreshold=15)
    points, descriptors = detector.detectAndCompute(luma, None)
    return Keypoints(np.reshape(cv2.KeyPoint.convert(points), (-1, 2)) + 0.5, descriptors)


def _fit_similarity(first: Keypoints, second: Keypoints) -> tuple[np.ndarray, int]:
    """Match keypoints, and fit a shift, scale and rotation from the first to the second by RANSAC.

    Returns the 3 x 3 matrix, in pixels, and the number of distinct places that support it: 0 if there is no sane fit.
    """
    no_fit = np.eye(3), 0
    if min(len(first.points), len(second.points)) < _LEAST_INLIERS:
        return no_fit
    distances, nearest = cv2.batchDistance(
        first.descriptors, second.descriptors, cv2.CV_32S, normType=cv2.NORM_HAMMING, K=2
    )
    is_clear = distances[:, 0] < _RATIO * distances[:, 1]
    sources = first.points[is_clear]
    targets = second.points[nearest[is_clear, 0]]
    if len(sources) < _LEAST_INLIERS:
        return no_fit
    matrix, is_inlier = cv2.estimateAffinePartial2D(
        sources, targets, ransacReprojThreshold=_INLIER_PIXELS, maxIters=600
    )
    if matrix is None:
        return no_fit
    scale = np.hypot(*matrix[0, :2])
    if not _SCALES[0] < scale < _SCALES[1] or abs(matrix[0, 1]) > _MOST_TILT * matrix[0, 0]:
        return no_fit
    # One corner is found at several scales, so count the small squares that have an inlier.
    squares = (targets[is_inlier.ravel() > 0] // _SAME_PLACE_PIXELS) @ (1, 1000)  # one number for each square
    return np.vstack([matrix, (0, 0, 1)]), len(np.unique(squares))
