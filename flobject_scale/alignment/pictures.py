"""SIFT Flow between two pictures of any shapes and scales, in their own pixels.

The coarse levels give an affine map, and with learned features a match for each patch. The second picture is resampled
through that map, since dense SIFT has one scale, and SIFT then decides the fine levels.
"""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.affine import corners_of, mapped, mirroring, shift, stretch
from flobject_scale.alignment.coarse import CoarseAlignment, coarse_alignments
from flobject_scale.alignment.crops import Region, origin_of
from flobject_scale.alignment.result import Alignment
from flobject_scale.alignment.sift import (
    Pyramid,
    Start,
    chance_distance,
    coarse_to_fine,
    confidence_of,
    rated,
    residuals,
)
from flobject_scale.settings import Align, Settings
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized, scaled

_OTHER_SCENE_SIDE = 256  # the long side at which different scenes are aligned; finer detail does not correspond
_SNAP = 0.04  # by which a map's scale and shear may differ from those of a plain crop, or of a resized copy
_MARGIN = 0.25  # of the first picture's sides: how much more of the second is searched around it
_LIKELY = 0.5  # the confidence from which a match counts
_UNLIKE = 0.1  # the confidence below which a pixel has no counterpart in a different scene


class _Pair(NamedTuple):
    """Two pictures at one scale, with the affine maps between them and from each to its original."""

    first: np.ndarray
    second: np.ndarray
    between: np.ndarray  # from the first to the second
    to_first: np.ndarray
    to_second: np.ndarray
    region: Region  # the part of the first original that `first` shows


def align_pictures(first: np.ndarray, second: np.ndarray, settings: Settings) -> Alignment:
    """Align two RGB pictures. The energy is that of the fine levels, at the size at which they were solved."""
    attempts = []
    for coarse in coarse_alignments(first, second, settings):
        pair = _at_one_scale(first, second, coarse, settings.align.long_side)
        attempts.append((_refined(pair, coarse, settings.align), pair))
    alignment, pair = max(attempts, key=lambda attempt: attempt[0].confidence.mean())
    return _at_full_size(alignment, pair, first.shape, second.shape)


def _at_one_scale(first: np.ndarray, second: np.ndarray, coarse: CoarseAlignment, long_side: int) -> _Pair:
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
    most_side = max(region_side * scales.max(), _OTHER_SCENE_SIDE) if coarse.is_same_scene else _OTHER_SCENE_SIDE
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
    return _Pair(small_first, small_second, between, to_first, to_second, coarse.region)


def _snapped_scales(affine: np.ndarray, first_shape: tuple[int, ...], second_shape: tuple[int, ...]) -> np.ndarray:
    """Return a map's scales in x and y. If those are nearly a crop's or a resized copy's, return exactly that."""
    scales = np.linalg.norm(affine[:2, :2], axis=1)
    exact = np.array([(1, 1), stretch(first_shape, second_shape).diagonal()[:2]])
    errors = np.abs(np.log(scales / exact)).max(axis=1)
    return exact[errors.argmin()] if errors.min() < _SNAP else scales


def _refined(pair: _Pair, coarse: CoarseAlignment, weights: Align) -> Alignment:
    """Solve the fine levels, and return the alignment of the pair's two pictures."""
    shape = pair.first.shape[:2]
    grid = pixel_grid(*shape)
    canvas, origin = _canvas(pair)
    from_canvas = pair.between @ np.linalg.inv(shift(*origin))
    source = Pyramid(pair.first)
    target = Pyramid(canvas)
    if coarse.matches:
        in_second, confidence = coarse.by_tokens(shape)
        flow = mapped(np.linalg.inv(pair.to_second @ from_canvas), in_second) - grid
        if coarse.is_same_scene:
            flow[_fits_at_rest(source, target, origin)] = origin
            patch_side = max(shape[0] / len(coarse.matches.patches.offsets), 1)
            fine = coarse_to_fine(source, target, weights, start=Start(flow, patch_side), origin=origin)
            fine = replace(fine, confidence=np.maximum(fine.confidence, confidence))
        else:  # SIFT would pull like parts apart, to line up their unlike textures
            fine = replace(rated(source[0], target[0], flow, weights, origin), confidence=confidence)
            fine.residual[confidence < _UNLIKE] = np.nan
    else:
        fine = coarse_to_fine(source, target, weights, origin=origin)

    if coarse.is_same_scene:  # what the second picture does not show has been matched to something else
        is_unseen = (fine.confidence < _LIKELY) & _is_outside(mapped(pair.between, grid), pair.second.shape)
        fine.flow[is_unseen] = origin
    positions = mapped(from_canvas, grid + fine.flow)
    is_outside = _is_outside(positions, pair.second.shape)
    return replace(
        fine,
        flow=positions - grid,
        residual=np.where(is_outside, np.float32(np.nan), fine.residual),
        confidence=np.where(is_outside, np.float32(0), fine.confidence),
        second_shape=pair.second.shape[:2],
        mirrored=coarse.is_mirrored,
    )


def _fits_at_rest(source: Pyramid, target: Pyramid, origin: tuple[int, int]) -> np.ndarray:
    """Tell for each pixel whether SIFT matches it well under the affine map alone, as (height, width) bool."""
    height, width, _ = source[0].shape
    flow = np.broadcast_to(np.rint(np.divide(origin, 2)).astype(int), (*source[1].shape[:2], 2))
    confidence = confidence_of(residuals(source[1], target[1], flow), chance_distance(source[1], target[1]))
    return resized(confidence, width, height, cv2.INTER_LINEAR) > _LIKELY


def _canvas(pair: _Pair) -> tuple[np.ndarray, tuple[int, int]]:
    """Resample the second picture into the first's frame, as far as it lies in or near that.

    Return that canvas, and the (x, y) in it of the first picture's first pixel.
    """
    size = np.array(pair.first.shape[1::-1])
    corners = mapped(np.linalg.inv(pair.between), corners_of(pair.second.shape)) + 0.5
    ends = np.clip([corners.min(axis=0), corners.max(axis=0)], -_MARGIN * size, (1 + _MARGIN) * size)
    (left, top), (right, bottom) = np.rint(ends).astype(int).tolist()
    canvas = cv2.warpAffine(
        pair.second,
        (pair.between @ shift(left, top))[:2],
        (max(right - left, 1), max(bottom - top, 1)),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return canvas, (-left, -top)


def _is_outside(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Tell for each of (height, width, 2) positions whether it is outside a picture of that shape."""
    return cv2.inRange(positions, (-0.5, -0.5), (shape[1] - 0.5, shape[0] - 0.5)) == 0


def _at_full_size(
    alignment: Alignment, pair: _Pair, first_shape: tuple[int, ...], second_shape: tuple[int, ...]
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
