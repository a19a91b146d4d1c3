"""SIFT Flow between two pictures of any shapes and scales, in their own pixels.

The coarse levels give an affine map, and with learned features a match for each patch. The second picture is resampled
through that map, since dense SIFT has one scale, and SIFT then decides the fine levels.
"""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.alignment.affine import mapped, mirroring, shift, stretch
from flobject_scale.alignment.coarse import CoarseAlignment, coarse_alignments
from flobject_scale.alignment.crops import origin_of
from flobject_scale.alignment.fine import Pair, refined
from flobject_scale.alignment.result import Alignment
from flobject_scale.settings import Settings
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized, scaled

_OTHER_SCENE_SIDE = 256  # the long side at which different scenes are aligned; finer detail does not correspond
_SNAP = 0.04  # by which a map's scale and shear may differ from those of a plain crop, or of a resized copy


def align_pictures(first: np.ndarray, second: np.ndarray, settings: Settings) -> Alignment:
    """Align two RGB pictures. The energy is that of the fine levels, at the size at which they were solved."""
    attempts = []
    for coarse in coarse_alignments(first, second, settings):
        pair = _at_one_scale(first, second, coarse, settings.align.long_side)
        attempts.append((refined(pair, coarse, settings.align), pair))
    alignment, pair = max(attempts, key=lambda attempt: attempt[0].confidence.mean())
    return _at_full_size(alignment, pair, first.shape, second.shape)


def _at_one_scale(first: np.ndarray, second: np.ndarray, coarse: CoarseAlignment, long_side: int) -> Pair:
    """Shrink the first picture's region to `long_side`, or to the second's scale, and resize the second to suit it."""
    affine = coarse.affine
    to_second = np.eye(3)
    if coarse.is_mirrored:
        to_second = mirroring(second.shape[1])
        second = cv2.flip(second, 1)
        affine = to_second @ affine
    part = first[coarse.region]
    region_side = max(part.shape[:2])
    scales = _snapped_scales(affine, first.shape, second.shape)
    most_side = max(region_side * scales.max(), _OTHER_SCENE_SIDE) if coarse.needs_sift else _OTHER_SCENE_SIDE
    scale = min(min(long_side, most_side) / region_side, 1)

    small_first = scaled(part, scale)
    width, height = np.rint(np.array(second.shape[1::-1]) * scale / scales).clip(1).astype(int).tolist()
    small_second = resized(second, width, height)
    to_first = origin_of(coarse.region) @ stretch(small_first.shape, part.shape)
    to_second = to_second @ stretch(small_second.shape, second.shape)
    between = np.linalg.solve(to_second, coarse.affine @ to_first)
    if np.allclose(between[:2, :2], np.eye(2), atol=1.5 * _SNAP):  # a whole shift needs no interpolation
        centre = (np.array(small_first.shape[1::-1]) - 1) / 2
        between = shift(*np.rint(mapped(between, centre) - centre))
    return Pair(small_first, small_second, between, to_first, to_second, coarse.region)


def _snapped_scales(affine: np.ndarray, first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> np.ndarray:
    """Return a map's scales in x and y. If those are nearly a crop's or a resized copy's, return exactly that."""
    scales = np.linalg.norm(affine[:2, :2], axis=1)
    exact = np.array([(1, 1), stretch(first_shape, second_shape).diagonal()[:2]])
    errors = np.abs(np.log(scales / exact)).max(axis=1)
    return exact[errors.argmin()] if errors.min() < _SNAP else scales


def _at_full_size(
    alignment: Alignment, pair: Pair, first_shape: tuple[int, ...], second_shape: tuple[int, ...]
) -> Alignment:
    """Convert the alignment of a pair into one between the originals. Outside its region, the affine map holds."""
    height, width = first_shape[:2]
    rows, columns = pair.region

    def enlarged(plane: np.ndarray, fill: float, interpolation: int = cv2.INTER_LINEAR) -> np.ndarray:
        inside = resized(plane, columns.stop - columns.start, rows.stop - rows.start, interpolation)
        margins = (rows.start, height - rows.stop, columns.start, width - columns.stop)
        return cv2.copyMakeBorder(inside, *margins, cv2.BORDER_CONSTANT, value=fill) if any(margins) else inside

    # Only the deviation from the affine map is interpolated, so that a plain crop or resized copy stays exact.
    grid = pixel_grid(*pair.first.shape[:2])
    deviation = cv2.transform(grid + alignment.flow - mapped(pair.between, grid), pair.to_second[:2, :2])
    flow = enlarged(deviation, 0)
    affine = pair.to_second @ pair.between @ np.linalg.inv(pair.to_first)
    per_x, per_y, constant = (affine - np.eye(3))[:2].T
    flow += (np.arange(width)[:, None] * per_x + constant).astype(np.float32)
    flow += (np.arange(height)[:, None, None] * per_y).astype(np.float32)
    return replace(
        alignment,
        flow=flow,
        residual=enlarged(alignment.residual, np.nan, cv2.INTER_NEAREST_EXACT),
        confidence=enlarged(alignment.confidence, 0),
        second_shape=second_shape[:2],
    )
