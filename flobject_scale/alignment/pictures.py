"""SIFT Flow between two pictures of any sizes, in their own pixels."""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.alignment.matcher import chance_distance
from flobject_scale.alignment.sift import Alignment, Pyramid, sift_flow
from flobject_scale.settings import Align
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import grey, resized, scaled

_LARGER = 1.1  # the ratio of long sides from which one picture may be a resized copy of the other
_FAR_LARGER = 1.6
_CROP_CORRELATION = 0.9  # above which a smaller picture is taken for a part of the larger
_MAX_CROP_AREA = 0.8  # of the larger picture
_WHOLE = (slice(0, None), slice(0, None))


def align_pictures(first: np.ndarray, second: np.ndarray, settings: Align) -> Alignment:
    """Compute SIFT Flow with both pictures shrunk to the settings' long side. The energy is the shrunken pair's.

    Dense SIFT has one scale. A picture of another size may be a crop or a resized copy, so both are tried.
    """
    attempts = []
    for first_scale, second_scale in _scales_to_try(first, second, settings.long_side):
        small_second = scaled(second, second_scale)
        mismatch, alignment = _aligned(scaled(first, first_scale), small_second, settings)
        attempts.append((mismatch, alignment, small_second.shape))
    _, alignment, small_shape = min(attempts, key=lambda attempt: attempt[0])
    if alignment.residual.shape == first.shape[:2] and small_shape == second.shape:
        return alignment
    return _at_full_size(alignment, first.shape, second.shape, small_shape)


def _scales_to_try(first: np.ndarray, second: np.ndarray, long_side: int) -> list[tuple[float, float]]:
    """Return the (first's scale, second's scale) to try, each of which brings both within `long_side` pixels.

    One is the same factor for both, which suits a crop. The other makes them the same size, which suits a resized copy.
    """
    sides = [max(picture.shape[:2]) for picture in (first, second)]
    common_scale = min(long_side / max(sides), 1)
    scales = []
    # A far smaller picture would fit somewhere in anything. So it keeps its relative size only if it is clearly a crop.
    smaller, larger = sorted((first, second), key=lambda picture: max(picture.shape[:2]))
    is_far_smaller = max(sides) > _FAR_LARGER * min(sides)
    if not is_far_smaller or _locate_crop(scaled(smaller, common_scale), scaled(larger, common_scale)):
        scales.append((common_scale, common_scale))
    do_sizes_differ = max(sides) > _LARGER * min(sides)
    if do_sizes_differ:
        common_side = min(long_side, *sides)
        scales.append((common_side / sides[0], common_side / sides[1]))
    return scales


def _at_full_size(
    alignment: Alignment,
    first_shape: tuple[int, ...],
    second_shape: tuple[int, ...],
    small_second_shape: tuple[int, ...],
) -> Alignment:
    """Convert the alignment of two shrunken pictures into one between the pictures at their own sizes."""
    height, width = first_shape[:2]
    # Factors in x and y: from the first picture to its small copy, and from the second's small copy to the second.
    shrink = np.divide(alignment.residual.shape[::-1], (width, height), dtype=np.float32)
    grow = np.divide(second_shape[1::-1], small_second_shape[1::-1], dtype=np.float32)
    flow = resized(alignment.flow, width, height, cv2.INTER_NEAREST_EXACT)
    residual = resized(alignment.residual, width, height, cv2.INTER_NEAREST_EXACT)
    # A pixel at p is at p * shrink in the small copy, and so matches (p * shrink + flow) * grow in the second picture.
    flow = flow * grow + (pixel_grid(height, width) + 0.5) * (shrink * grow - 1)
    return replace(alignment, flow=flow, residual=residual, second_shape=(second_shape[0], second_shape[1]))


def _aligned(first: np.ndarray, second: np.ndarray, settings: Align) -> tuple[float, Alignment]:
    """Align two pictures, and return their mismatch with the alignment.

    The mismatch is the mean distance between matched descriptors, as a share of that between random ones. If one
    picture is a crop of the other, it is aligned with that region alone, and the residual is NaN outside it.
    """
    first_region = _locate_crop(second, first) or _WHOLE
    second_region = _locate_crop(first, second) or _WHOLE
    first_pyramid = Pyramid(first[first_region])
    second_pyramid = Pyramid(second[second_region])
    alignment = sift_flow(first_pyramid, second_pyramid, **settings.model_dump(exclude={"long_side"}))

    first_top, first_left = (span.start for span in first_region)
    second_top, second_left = (span.start for span in second_region)
    flow = np.full((*first.shape[:2], 2), (second_left - first_left, second_top - first_top), np.float32)
    flow[first_region] += alignment.flow
    residual = np.full(first.shape[:2], np.nan, np.float32)
    residual[first_region] = alignment.residual
    mismatch = alignment.data / alignment.residual.size / chance_distance(first_pyramid[0], second_pyramid[0])
    return mismatch, replace(alignment, flow=flow, residual=residual, second_shape=second.shape[:2])


def _locate_crop(part: np.ndarray, picture: np.ndarray) -> tuple[slice, slice] | None:
    """Return the rows and columns of `picture` that `part` shows, if it is much smaller and plainly a crop.

    This is template matching, since SIFT Flow cannot reach that far.
    """
    height, width = part.shape[:2]
    if height > picture.shape[0] or width > picture.shape[1] or part.size > _MAX_CROP_AREA * picture.size:
        return None
    _, correlation, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(grey(picture), grey(part), cv2.TM_CCOEFF_NORMED))
    return (slice(y, y + height), slice(x, x + width)) if correlation > _CROP_CORRELATION else None
