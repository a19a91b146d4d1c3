"""What moves on its own: the flow that neither the camera nor noise explains.

Flow and motion are (rows, columns, 2) float32, on the grid of 8 px cells. `before` and `after` are the pair's grey
pictures at half size, where a cell is 4 px a side: that is cheaper to compare, and less noisy.
"""

from functools import lru_cache
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision import CELL
from flobject_scale.vision.fitting import camera_motion, focus_and_shift, upper_median
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points
from flobject_scale.vision.picture import grey, halved

_USUAL_NOISE = 0.1  # the median speed that a pair's field is scaled down to
_MOVING_SPEED = 1.0
_MOVING_CELLS = 6
_LEAST_SPEED = 0.5
_SAME_LIGHT = 0.9
_AT_REST = 0.15  # pixels of flow
_CAMERA_GAIN = 0.5  # grey levels by which a cell must match better one way, to count for or against the camera
_MIN_GAIN = 1.5  # grey levels by which a cell's own flow must match better than the scene's
_MIN_TEXTURE = 4.0  # a cell's mean gradient, in grey levels
_LEAST_TEXTURED_CELLS = 50
_LEAST_STREAMING = 0.3  # the share of all cells that are not at rest, below which the camera is
_MOST_OFF_CENTRE = 0.3  # of the long side, for a focus of expansion
_NEAR_FOCUS = 0.1  # of the long side; within this, flow is too slow to judge
# Traffic moves mostly along the epipolar lines, so only a small part of its motion shows. That part is scaled up.
_EPIPOLAR_GAIN = 4.0
_EPIPOLAR_NOISE = 1.5
_LEAST_SHARE = 0.9  # of a cell's flow that must be its own, as near walls stream by with errors in proportion
_GROUND_SHARE = 0.9  # of the ground's speed, below which a thing lags behind it
_LEAST_OUTWARD = 0.3  # pixels by which flow along a ray must exceed flow across it
_LEAST_GROUND_CELLS = 10
_GROUND_QUANTILE = 0.3  # below the median, since whatever stands on the ground is nearer, and so faster
_HALF_CELL = CELL // 2
_SUBPIXELS = 256  # interpolation is in integers, with so many steps to a pixel


class PairMotion(NamedTuple):
    """What the flow between two pictures shows. Speeds are in pixels per 1/25 s at 240 lines."""

    camera: np.ndarray  # the 3 x 3 homography, in pixels
    field: np.ndarray  # each cell's motion relative to the scene. It is scaled down if the pair is noisy
    object_speed: float  # the mean of that motion over the picture, at its true scale
    is_fast: np.ndarray  # (rows, columns): the cells of things that clearly move


def pair_motion(first: np.ndarray, second: np.ndarray, flow: np.ndarray, gap: float | None) -> PairMotion:
    """Divide a pair's flow into the camera's motion and that of things on their own.

    A cell has none of its own unless the pictures themselves confirm it: on flat sky or road, any flow fits.

    Args:
        first, second: the two pictures, in grey or RGB.
        flow: from the first to the second, in pixels.
        gap: the seconds between the pictures. None counts as 1/25 s.
    """
    height = flow.shape[0] * CELL
    width = flow.shape[1] * CELL
    before, after = (halved(grey(picture)[:height, :width]) for picture in (first, second))
    camera, camera_flow = _confirmed_camera(before, after, flow)
    residual = flow - camera_flow
    # The factor from this pair's pixels to the result's unit.
    to_nominal = NOMINAL_LINES / min(first.shape[:2]) * NOMINAL_GAP / (gap or NOMINAL_GAP)
    # A caption stays just where it is while the scene moves, and is no object.
    is_off_camera = (to_nominal * _lengths(residual) > _LEAST_SPEED) & (_lengths(flow) > _AT_REST)
    gain = 1.0
    usual_noise = _USUAL_NOISE
    off_rays = _residual_of_forward_motion(flow, before)
    if off_rays is not None:  # no homography explains the scene of a camera that moves forward
        residual = off_rays
        gain = _EPIPOLAR_GAIN  # traffic moves mostly the same way as the scene, so little of its motion is left
        usual_noise = _EPIPOLAR_NOISE
    residual = np.nan_to_num(residual).clip(-height, height).astype(np.float32)
    speeds = _lengths(residual)
    if gain * to_nominal * speeds.max() < _LEAST_SPEED:  # nothing comes near to moving, so skip the costly check
        return PairMotion(camera, np.zeros_like(flow), 0.0, np.zeros(flow.shape[:2], bool))

    confirmed = _confirmed_residual(before, after, flow, residual)
    own_speeds = to_nominal * _lengths(confirmed)
    # Most of a picture is scene, so the median speed is the pair's own noise. If that is high, scale the field down.
    scale = gain * to_nominal / max(gain * to_nominal * upper_median(speeds) / usual_noise, 1)
    field = np.clip(confirmed * np.float32(scale), -NOMINAL_LINES, NOMINAL_LINES)
    is_fast = is_off_camera & (gain * own_speeds > _LEAST_SPEED) & _has_same_light(before, after)
    return PairMotion(camera, field, float(own_speeds.mean()), is_fast)


def is_moving(motion: np.ndarray) -> bool:
    """Tell whether enough cells of a `PairMotion.field` are fast enough for something to be moving."""
    return bool((_lengths(motion) > _MOVING_SPEED).sum() >= _MOVING_CELLS)


def _has_same_light(before: np.ndarray, after: np.ndarray) -> bool:
    """Tell whether two pictures are about as bright. When a lamp is switched, flow seeks out the old levels."""
    darker, brighter = sorted(cv2.mean(picture)[0] for picture in (before, after))
    return darker >= _SAME_LIGHT * brighter


def _confirmed_camera(before: np.ndarray, after: np.ndarray, flow: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera's homography, and its flow. It is at rest if more cells match better that way.

    Flow spreads from fast traffic over a flat road, and the fit then follows the traffic.
    """
    camera = camera_motion(flow)
    points = grid_points(flow.shape)
    camera_flow = np.nan_to_num(cv2.perspectiveTransform(points, camera) - points)
    if _lengths(camera_flow).max() > _AT_REST:
        gains = _matching_errors(before, after, np.zeros_like(flow)) - _matching_errors(before, after, camera_flow)
        if np.count_nonzero(gains < -_CAMERA_GAIN) > np.count_nonzero(gains > _CAMERA_GAIN):
            return np.eye(3), np.zeros_like(flow)
    return camera, camera_flow


def _confirmed_residual(before: np.ndarray, after: np.ndarray, flow: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return the residual flow in the cells that stay in view and match much better with it than without; else 0.

    `residual` is the part of `flow` that the camera does not explain. `before` and `after` are the two grey pictures.
    """
    rows, columns, _ = flow.shape
    x, y = cv2.split((grid_points(flow.shape) + flow.astype(np.float64)) / CELL)  # where each cell's middle lands
    stays_in_view = (x >= 1) & (x < columns - 1) & (y >= 1) & (y < rows - 1)
    own_error = _matching_errors(before, after, flow)
    scene_error = _matching_errors(before, after, flow - residual)
    matches_better = scene_error - own_error > np.maximum(_MIN_GAIN, own_error / 2)
    return np.where((stays_in_view & matches_better)[..., None], residual, 0)


@kernel
def _matching_errors(before: np.ndarray, after: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return each cell's mean absolute difference from the place that its flow leads to, (rows, columns).

    `before` and `after` are grey pictures at half size, where a cell is 4 x 4 pixels, and `flow` is in full-size
    pixels. The interpolation is bilinear and in fixed point, with `_SUBPIXELS` steps to a pixel.
    """
    rows, columns, _ = flow.shape
    height, width = after.shape
    errors = np.empty((rows, columns), np.float32)
    for row in range(rows):
        for column in range(columns):
            # Where the cell's top left lands, kept just far enough inside for the extra pixel that is read.
            x = min(max(column * _HALF_CELL + flow[row, column, 0] / 2, 0), width - _HALF_CELL - 0.01)
            y = min(max(row * _HALF_CELL + flow[row, column, 1] / 2, 0), height - _HALF_CELL - 0.01)
            left, x_fraction = divmod(int(x * _SUBPIXELS), _SUBPIXELS)
            top, y_fraction = divmod(int(y * _SUBPIXELS), _SUBPIXELS)
            total = np.int64(0)
            for down in range(_HALF_CELL):
                for across in range(_HALF_CELL):
                    upper = _between(after, top + down, left + across, x_fraction)
                    lower = _between(after, top + down + 1, left + across, x_fraction)
                    own = np.int64(before[row * _HALF_CELL + down, column * _HALF_CELL + across])
                    total += abs(upper * (_SUBPIXELS - y_fraction) + lower * y_fraction - own * _SUBPIXELS**2)
            errors[row, column] = total / (_SUBPIXELS * _HALF_CELL) ** 2
    return errors


@inlined
def _between(plane: np.ndarray, y: int, x: int, fraction: int) -> np.int64:
    """Return the level at `fraction` subpixels to the right of a pixel, times `_SUBPIXELS`."""
    row = np.uintp(y)  # an unsigned index needs no check for counting from the end
    return (
        np.int64(plane[row, np.uintp(x)]) * (_SUBPIXELS - fraction) + np.int64(plane[row, np.uintp(x + 1)]) * fraction
    )


def _lengths(vectors: np.ndarray) -> np.ndarray:
    """Return the length of each of (..., 2) vectors."""
    return np.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


@lru_cache(maxsize=4)
def _centred_points(shape: tuple[int, ...]) -> np.ndarray:
    """Return each cell's (x, y) from the grid's centre, in units of about the picture's long side."""
    points = grid_points(shape)
    return (points - (points[0, 0] + points[-1, -1]) / 2) / points[-1, -1].max()


def _is_textured(luma: np.ndarray) -> np.ndarray:
    """Tell for each cell of a half-size picture whether its mean gradient is enough to trust its flow."""
    dx = cv2.Sobel(luma, cv2.CV_32F, 1, 0, ksize=1)
    dy = cv2.Sobel(luma, cv2.CV_32F, 0, 1, ksize=1)
    magnitudes = np.sqrt(dx * dx + dy * dy)
    magnitudes[[0, -1]] = 0  # the outermost pixels have no gradient of their own
    magnitudes[:, [0, -1]] = 0
    return (
        cv2.resize(magnitudes, None, fx=1 / _HALF_CELL, fy=1 / _HALF_CELL, interpolation=cv2.INTER_AREA) > _MIN_TEXTURE
    )


def _residual_of_forward_motion(flow: np.ndarray, before: np.ndarray) -> np.ndarray | None:
    """Return the flow that a camera moving forward does not explain, or None if the camera is not moving forward.

    No homography cancels such motion. Apart from a shift due to turning, the scene streams away from one point, the
    focus of expansion, and nearer things stream faster. What is left is the flow across those rays, and what lags
    behind the road, as traffic going the same way does. `before` is the first grey picture, at half size.
    """
    if np.count_nonzero(_lengths(flow) > _AT_REST) < _LEAST_STREAMING * flow[..., 0].size:
        return None
    is_textured = _is_textured(before)
    if is_textured.sum() < _LEAST_TEXTURED_CELLS:
        return None
    points = _centred_points(flow.shape)
    textured = np.flatnonzero(is_textured)
    focus, shift = focus_and_shift(points.reshape(-1, 2).take(textured, 0), flow.reshape(-1, 2).take(textured, 0))
    if np.abs(focus).max() > _MOST_OFF_CENTRE:
        return None

    offsets = points - focus.astype(np.float32)
    unturned = flow - shift.astype(np.float32)
    rays = offsets / (_lengths(offsets)[..., None] + 1e-3)
    outward = unturned[..., 0] * rays[..., 0] + unturned[..., 1] * rays[..., 1]
    off_ray = _lengths(unturned - rays * np.maximum(outward, 0)[..., None])
    streams_out = outward > _LEAST_OUTWARD + off_ray
    # Most textured cells must stream outward, both to the left and to the right of the focus.
    for side in (offsets[..., 0] < -_NEAR_FOCUS, offsets[..., 0] > _NEAR_FOCUS):
        cells = is_textured & side
        if streams_out[cells].sum() <= cells.sum() / 2:
            return None

    # Nothing at rest is farther than the ground behind it, so nothing at rest streams out more slowly.
    # The ground's flow is in proportion to the distances from the focus and below the horizon.
    ground_flow_per_speed = _lengths(offsets) * offsets[..., 1].clip(0)
    is_ground = is_textured & streams_out & (offsets[..., 1] > _NEAR_FOCUS)
    camera_speed = 0.0
    if is_ground.sum() > _LEAST_GROUND_CELLS:
        camera_speed = float(np.quantile(outward[is_ground] / ground_flow_per_speed[is_ground], _GROUND_QUANTILE))
    residual = unturned - rays * np.maximum(outward, _GROUND_SHARE * camera_speed * ground_flow_per_speed)[..., None]
    # Flow errs in proportion to its speed, so a residual counts only where it is nearly as large as the flow.
    return residual * (_lengths(residual) > _LEAST_SHARE * _lengths(unturned))[..., None]
