"""What moves on its own: the flow that neither the camera nor noise explains."""

from functools import lru_cache

import cv2
import numpy as np

from flobject_scale.jit import inlined, kernel
from flobject_scale.vision import CELL
from flobject_scale.vision.fitting import focus_and_shift, middle
from flobject_scale.vision.flow import NOMINAL_GAP, NOMINAL_LINES, grid_points
from flobject_scale.vision.picture import grey
from flobject_scale.vision.tracking import halved

_USUAL_NOISE = 0.1  # the median speed that a pair's field is scaled down to
_MOVING_SPEED = 1.0
_MOVING_CELLS = 6
_MIN_GAIN = 1.5  # grey levels by which a cell's own flow must match better than the scene's
_MIN_TEXTURE = 4.0
# Traffic moves mostly along the epipolar lines, so only a small part of its motion shows. That part is scaled up.
_EPIPOLAR_GAIN = 4.0
_EPIPOLAR_NOISE = 1.5
_LEAST_SHARE = 0.9  # of a cell's flow that must be its own, as near walls stream by with errors in proportion
_GROUND_SHARE = 0.9
_HALF = CELL // 2  # pictures are compared at half size, which is cheaper and less noisy


def independent_motion(
    first: np.ndarray, second: np.ndarray, flow: np.ndarray, camera: np.ndarray, gap: float | None
) -> np.ndarray:
    """A grid of motion relative to the scene, in pixels per 1/25 s at 240 lines. An unknown gap counts as 1/25 s.

    Most of a picture is scene, so the median speed is the pair's own noise; where that is high, the field is scaled
    down. A cell is zero unless the pictures themselves bear its motion out: on flat sky or road, any flow fits.
    """
    height, width = flow.shape[0] * CELL, flow.shape[1] * CELL
    before, after = (halved(grey(picture)[:height, :width]) for picture in (first, second))
    points = grid_points(flow.shape)
    scale = NOMINAL_LINES / min(first.shape[:2]) * NOMINAL_GAP / (gap or NOMINAL_GAP)
    residual, noise = _off_epipolar(flow, before), _EPIPOLAR_NOISE
    if residual is None:
        residual, noise = points + flow - cv2.perspectiveTransform(points, camera.astype(float)), _USUAL_NOISE
    else:
        scale *= _EPIPOLAR_GAIN
    residual = np.nan_to_num(residual).clip(-height, height).astype(np.float32)
    speeds = _speed(residual)
    scale /= max(scale * middle(speeds) / noise, 1)
    if scale * speeds.max() < _MOVING_SPEED / 2:
        return np.zeros_like(flow)
    confirmed = _confirmed(before, after, flow, residual)
    return np.clip(confirmed * np.float32(scale), -NOMINAL_LINES, NOMINAL_LINES)


def is_moving(motion: np.ndarray) -> bool:
    return bool((_speed(motion) > _MOVING_SPEED).sum() >= _MOVING_CELLS)


@inlined
def _mismatch(before: np.ndarray, after: np.ndarray, row: int, column: int, dx: float, dy: float) -> float:
    """Return a cell's mean difference, in the halved pictures, from where a flow leads."""
    x = min(max(column * _HALF + dx / 2, 0), after.shape[1] - _HALF - 0.01)
    y = min(max(row * _HALF + dy / 2, 0), after.shape[0] - _HALF - 0.01)
    left, top, total = np.uintp(x), np.uintp(y), 0
    across, down, one = int(256 * (x - left)), int(256 * (y - top)), np.uintp(1)
    for line in range(np.uintp(_HALF)):
        for item in range(np.uintp(_HALF)):
            v, u = top + np.uintp(line), left + np.uintp(item)
            upper = after[v, u] * (256 - across) + after[v, u + one] * across
            lower = after[v + one, u] * (256 - across) + after[v + one, u + one] * across
            own = before[np.uintp(row * _HALF + line), np.uintp(column * _HALF + item)]
            total += abs(upper * (256 - down) + lower * down - own * 256**2)
    return total / (256 * _HALF) ** 2


@kernel
def _confirmed(before: np.ndarray, after: np.ndarray, flow: np.ndarray, residual: np.ndarray) -> np.ndarray:
    """Return the residual in the cells that stay in view, and match much better with it than without."""
    rows, columns = flow.shape[:2]
    confirmed = np.zeros_like(residual)
    for row, column in np.ndindex(rows, columns):
        dx, dy = flow[row, column, 0], flow[row, column, 1]
        x, y = column + (dx + (CELL - 1) / 2) / CELL, row + (dy + (CELL - 1) / 2) / CELL
        if 1 <= x < columns - 1 and 1 <= y < rows - 1:
            scene = _mismatch(before, after, row, column, dx - residual[row, column, 0], dy - residual[row, column, 1])
            if scene > _MIN_GAIN:
                own = _mismatch(before, after, row, column, dx, dy)
                if scene - own > max(_MIN_GAIN, own / 2):
                    confirmed[row, column] = residual[row, column]
    return confirmed


def _speed(field: np.ndarray) -> np.ndarray:
    return np.sqrt(field[..., 0] ** 2 + field[..., 1] ** 2)


@lru_cache(maxsize=4)
def _centred_points(shape: tuple[int, ...]) -> np.ndarray:
    points = grid_points(shape)
    return (points - (points[0, 0] + points[-1, -1]) / 2) / points[-1, -1].max()


@kernel
def _textured(luma: np.ndarray) -> np.ndarray:
    """Tell for each cell of a halved picture whether its mean gradient is enough to trust its flow."""
    rows, columns = luma.shape[0] // _HALF, luma.shape[1] // _HALF
    textured, sums = np.empty((rows, columns), np.bool_), np.zeros(luma.shape[1], np.float32)
    for row in range(rows):
        sums.fill(0)
        for y in range(max(row * _HALF, 1), min((row + 1) * _HALF, len(luma) - 1)):
            above, line, below = luma[y - 1], luma[y], luma[y + 1]
            for x in range(len(sums) - 2):
                dx = np.float32(line[x + 2]) - np.float32(line[x])
                dy = np.float32(below[x + 1]) - np.float32(above[x + 1])
                sums[x + 1] += np.sqrt(dx * dx + dy * dy)
        for column in range(columns):
            total = 0.0
            for x in range(_HALF):
                total += sums[column * _HALF + x]
            textured[row, column] = total > _MIN_TEXTURE * _HALF**2
    return textured


def _off_epipolar(flow: np.ndarray, luma: np.ndarray) -> np.ndarray | None:
    """Return the flow off the epipolar lines if the camera moves forward, which no homography cancels; else None.

    Apart from a shift due to turning, the scene then streams away from one point, each part at its own depth's speed.
    What is left is the flow across those rays, and what lags behind the road, as traffic going the same way does.
    """
    textured = _textured(luma)
    if textured.sum() < 50:
        return None
    points, chosen = _centred_points(flow.shape), np.flatnonzero(textured)
    focus, shift = focus_and_shift(*(each.reshape(-1, 2).take(chosen, 0) for each in (points, flow))).reshape(2, 2)
    if np.abs(focus).max() > 0.3:
        return None
    offsets, moved = points - focus.astype(np.float32), flow - shift.astype(np.float32)
    rays = offsets / (_speed(offsets)[..., None] + 1e-3)
    outward = moved[..., 0] * rays[..., 0] + moved[..., 1] * rays[..., 1]
    streams = outward > 0.3 + _speed(moved - rays * np.maximum(outward, 0)[..., None])
    sides = (textured & (side * offsets[..., 0] > 0.1) for side in (-1, 1))
    if not all(streams[side].sum() > side.sum() / 2 for side in sides):
        return None
    # Nothing at rest is farther than the ground behind it, whose flow grows with the depth below the horizon.
    ground, is_low = _speed(offsets) * offsets[..., 1].clip(0), textured & streams & (offsets[..., 1] > 0.1)
    pace = float(np.quantile(outward[is_low] / ground[is_low], 0.3)) if is_low.sum() > 10 else 0
    residual = moved - rays * np.maximum(outward, _GROUND_SHARE * pace * ground)[..., None]
    return residual * (_speed(residual) > _LEAST_SHARE * _speed(moved))[..., None]
