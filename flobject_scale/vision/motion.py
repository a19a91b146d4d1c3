"""What moves on its own: the flow that neither the camera nor noise explains.

Flow and motion are (rows, columns, 2) float32, on the grid of 8 px cells. `before` and `after` are the pair's grey
pictures at half size, where a cell is 4 px a side: that is cheaper to compare, and less noisy.
"""

from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.fitting import focus_and_shift, upper_median
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points
from flobject_scale.vision.picture import grey, halved

_USUAL_NOISE = 0.1  # the median speed that a pair's field is scaled down to
_MOVING_SPEED = 1.0
_MOVING_CELLS = 6
_MIN_GAIN = 1.5  # grey levels by which a cell's own flow must match better than the scene's
_MIN_TEXTURE = 4.0  # a cell's mean gradient, in grey levels
_LEAST_TEXTURED_CELLS = 50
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


def independent_motion(
    first: np.ndarray, second: np.ndarray, flow: np.ndarray, camera: np.ndarray, gap: float | None
) -> np.ndarray:
    """Return each cell's motion relative to the scene, in pixels per 1/25 s at 240 lines.

    A cell is zero unless the pictures themselves confirm its motion: on flat sky or road, any flow fits.

    Args:
        first, second: the two pictures, in grey or RGB.
        flow: from the first to the second, in pixels.
        camera: the 3 x 3 homography that `camera_motion` fits to that flow.
        gap: the seconds between the pictures. None counts as 1/25 s.
    """
    height = flow.shape[0] * CELL
    width = flow.shape[1] * CELL
    before, after = (halved(grey(picture)[:height, :width]) for picture in (first, second))
    # `scale` starts as the factor from this pair's pixels to the result's unit.
    scale = NOMINAL_LINES / min(first.shape[:2]) * NOMINAL_GAP / (gap or NOMINAL_GAP)
    residual = _residual_of_forward_motion(flow, before)
    if residual is None:  # the camera is not moving forward, so the homography explains the scene
        points = grid_points(flow.shape)
        residual = points + flow - cv2.perspectiveTransform(points, camera.astype(float))
        usual_noise = _USUAL_NOISE
    else:
        scale *= _EPIPOLAR_GAIN  # traffic moves mostly the same way as the scene, so little of its motion is left
        usual_noise = _EPIPOLAR_NOISE
    residual = np.nan_to_num(residual).clip(-height, height).astype(np.float32)
    # Most of a picture is scene, so the median speed is the pair's own noise. If that is high, scale the field down.
    speeds = _lengths(residual)
    scale /= max(scale * upper_median(speeds) / usual_noise, 1)
    if scale * speeds.max() < _MOVING_SPEED / 2:  # nothing comes near to moving, so skip the costly check
        return np.zeros_like(flow)
    confirmed = _confirmed_residual(before, after, flow, residual)
    return np.clip(confirmed * np.float32(scale), -NOMINAL_LINES, NOMINAL_LINES)


def is_moving(motion: np.ndarray) -> bool:
    """Tell whether enough cells of an `independent_motion` are fast enough for something to be moving."""
    return bool((_lengths(motion) > _MOVING_SPEED).sum() >= _MOVING_CELLS)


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


def _matching_errors(before: np.ndarray, after: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Return each cell's mean absolute difference from the place that its flow leads to, (rows, columns).

    `before` and `after` are grey pictures at half size, where a cell is 4 x 4 pixels, and `flow` is in full-size
    pixels. The interpolation is in fixed point, with `_SUBPIXELS` steps to a pixel.
    """
    rows, columns, _ = flow.shape
    height, width = after.shape
    # Where each cell's top left lands, kept just far enough inside for the extra pixel that interpolation reads.
    x = (np.arange(columns) * _HALF_CELL + flow[..., 0] / 2).clip(0, width - _HALF_CELL - 0.01)
    y = (np.arange(rows)[:, None] * _HALF_CELL + flow[..., 1] / 2).clip(0, height - _HALF_CELL - 0.01)
    left, x_fraction = np.divmod((x * _SUBPIXELS).astype(np.int32), _SUBPIXELS)
    top, y_fraction = np.divmod((y * _SUBPIXELS).astype(np.int32), _SUBPIXELS)
    # Gather 5 x 5 pixels for each cell, as (5, 5, rows, columns), and interpolate bilinearly to 4 x 4.
    offsets = np.add.outer(np.arange(_HALF_CELL + 1) * width, np.arange(_HALF_CELL + 1))
    moved = after.take(np.add.outer(offsets, top * width + left)).astype(np.int32)
    moved = moved[:, :-1] * (_SUBPIXELS - x_fraction) + moved[:, 1:] * x_fraction
    moved = moved[:-1] * (_SUBPIXELS - y_fraction) + moved[1:] * y_fraction
    cells = before.reshape(rows, _HALF_CELL, columns, _HALF_CELL).transpose(1, 3, 0, 2).astype(np.int32, order="C")
    return np.abs(moved - cells * _SUBPIXELS**2).sum(axis=(0, 1), dtype=np.int32) / (_SUBPIXELS * _HALF_CELL) ** 2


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
