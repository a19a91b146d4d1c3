"""What moves on its own: the flow that neither the camera nor noise explains."""

import cv2
import numpy as np

from flobject_scale.vision import CELL
from flobject_scale.vision.flow import NOMINAL_GAP, grid_points, on_grid, pixel_grid
from flobject_scale.vision.picture import grey

_NOMINAL_LINES = 240
_USUAL_NOISE = 0.1  # the median speed that a pair's field is scaled down to
_MOVING_SPEED = 1.0
_MOVING_CELLS = 6
_MIN_GAIN = 1.5  # grey levels by which a cell's own flow must match better than the scene's
_MIN_TEXTURE = 4.0
# Traffic moves mostly along the epipolar lines, so only a small part of its motion shows. That part is scaled up.
_EPIPOLAR_GAIN = 4.0
_EPIPOLAR_NOISE = 1.5


def independent_motion(
    first: np.ndarray, second: np.ndarray, dense: np.ndarray, camera: np.ndarray, gap: float | None
) -> np.ndarray:
    """A grid of motion relative to the scene, in pixels per 1/25 s at 240 lines. An unknown gap counts as 1/25 s.

    Most of a picture is scene, so the median speed is the pair's own noise; where that is high, the field is scaled
    down. A cell is zero unless the pictures themselves bear its motion out: on flat sky or road, any flow fits.
    """
    flow = on_grid(dense)
    height, width = flow.shape[0] * CELL, flow.shape[1] * CELL
    before, after = (_halved(grey(picture)[:height, :width]).astype(np.float32) for picture in (first, second))
    points = grid_points(flow.shape)
    scale = _NOMINAL_LINES / min(first.shape[:2]) * NOMINAL_GAP / (gap or NOMINAL_GAP)
    residual, noise = _off_epipolar(flow, before), _EPIPOLAR_NOISE
    if residual is None:
        residual, noise = points + flow - cv2.perspectiveTransform(points, camera.astype(float)), _USUAL_NOISE
    else:
        scale *= _EPIPOLAR_GAIN
    residual = np.nan_to_num(residual).clip(-height, height).astype(np.float32)
    scale /= max(scale * float(np.median(_speed(residual))) / noise, 1)
    if scale * _speed(residual).max() < _MOVING_SPEED / 2:
        return np.zeros_like(flow)

    targets = 0.5 * _halved(dense[:height, :width]) + pixel_grid(*before.shape)

    def mismatch(targets: np.ndarray) -> np.ndarray:
        warped = cv2.remap(after, targets, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
        return _by_cell(cv2.absdiff(warped, before))

    own = mismatch(targets)
    gain = mismatch(targets - cv2.resize(0.5 * residual, before.shape[::-1], interpolation=cv2.INTER_NEAREST)) - own
    x, y = cv2.split(points + flow)
    stays_in_view = (x >= CELL) & (y >= CELL) & (x < width - CELL) & (y < height - CELL)
    confirmed = (gain > np.maximum(_MIN_GAIN, own / 2)) & stays_in_view
    return np.clip(residual * confirmed[..., None] * np.float32(scale), -_NOMINAL_LINES, _NOMINAL_LINES)


def is_moving(motion: np.ndarray) -> bool:
    return bool((_speed(motion) > _MOVING_SPEED).sum() >= _MOVING_CELLS)


def _halved(plane: np.ndarray) -> np.ndarray:
    """Shrink a plane to half size, at which comparing pictures is cheaper and less noisy."""
    return cv2.resize(plane, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_LINEAR)


def _by_cell(halved: np.ndarray) -> np.ndarray:
    return _halved(_halved(halved))


def _speed(field: np.ndarray) -> np.ndarray:
    return np.sqrt(field[..., 0] ** 2 + field[..., 1] ** 2)


def _off_epipolar(flow: np.ndarray, luma: np.ndarray) -> np.ndarray | None:
    """Return the flow off the epipolar lines if the camera moves forward, which no homography cancels; else None.

    Apart from a shift due to turning, the scene then streams away from one point, each part at its own depth's speed.
    What is left is the flow across those rays, and any flow toward that point.
    """
    across, down = (cv2.Sobel(luma, cv2.CV_32F, *axis, ksize=1) for axis in ((1, 0), (0, 1)))
    textured = _by_cell(np.sqrt(across * across + down * down)) > _MIN_TEXTURE
    if textured.sum() < 50:
        return None
    points = grid_points(flow.shape)
    points = (points - (points[0, 0] + points[-1, -1]) / 2) / points[-1, -1].max()
    x, y, dx, dy = (plane[textured] for field in (points, flow) for plane in (field[..., 0], field[..., 1]))
    # (flow - shift) x (point - focus) = 0 is linear in focus, shift and their cross product.
    terms, sums = np.stack([-dy, dx, y, -x, np.ones_like(x)]).astype(float), dx * y - dy * x
    weights, tolerance = np.ones(len(x)), 0.03 + 0.02 * np.hypot(dx, dy)
    for _ in range(8):
        weighted = terms * weights
        solution = np.linalg.solve(weighted @ terms.T + 1e-3 * weights.sum() * np.eye(5), weighted @ sums)
        weights = 1 / (1 + ((solution @ terms - sums) / tolerance) ** 2)
    focus, shift = solution[:2], solution[2:4]

    if np.abs(focus).max() > 0.3:
        return None
    offsets, moved = points - focus, flow - shift
    rays = offsets / (_speed(offsets)[..., None] + 1e-3)
    outward = moved[..., 0] * rays[..., 0] + moved[..., 1] * rays[..., 1]
    residual = moved - rays * np.maximum(outward, 0)[..., None]
    streams = outward > 0.3 + _speed(residual)
    sides = (textured & (side * offsets[..., 0] > 0.1) for side in (-1, 1))
    is_forward = all(streams[side].sum() > side.sum() / 2 for side in sides)
    return residual if is_forward else None
