"""SIFT Flow between two pictures of any sizes, in their own pixels."""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.search.matcher import chance_distance
from flobject_scale.settings import Align
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import grey, resized, scaled
from flobject_scale.vision.siftflow.align import Alignment, Pyramid, sift_flow

_FAR_LARGER = 1.6
_CROP_LIKENESS = 0.9  # the correlation above which a smaller picture is taken for a part of the larger


def align_pictures(first: np.ndarray, second: np.ndarray, settings: Align) -> Alignment:
    """Compute SIFT Flow with both pictures shrunk to the settings' long side. The energy is the shrunken pair's.

    Dense SIFT has one scale. A picture of another size may be a crop or a resized copy, so both readings are tried.
    """
    sides = [max(picture.shape[:2]) for picture in (first, second)]
    together, apart = min(settings.long_side / max(sides), 1), min(settings.long_side, *sides)
    readings = [(together, together)]
    if max(sides) > 1.1 * min(sides):
        readings.append((apart / sides[0], apart / sides[1]))
    # At one scale, a far smaller picture fits somewhere in anything, so that reading needs it to be a plain crop.
    part, whole = (scaled(each, together) for each in sorted((first, second), key=lambda each: max(each.shape[:2])))
    if max(sides) > _FAR_LARGER * min(sides) and not _place_of(part, whole):
        del readings[0]
    tried = []
    for ours, theirs in readings:
        small = scaled(second, theirs)
        tried.append((*_aligned(scaled(first, ours), small, settings), small.shape))
    _, alignment, shape = min(tried, key=lambda reading: reading[0])
    if alignment.residual.shape == first.shape[:2] and shape == second.shape:
        return alignment

    height, width = first.shape[:2]
    shrink = np.divide(alignment.residual.shape[::-1], (width, height), dtype=np.float32)
    grow = np.divide(second.shape[1::-1], shape[1::-1], dtype=np.float32)
    flow, residual = (
        resized(plane, width, height, cv2.INTER_NEAREST_EXACT) for plane in (alignment.flow, alignment.residual)
    )
    flow = flow * grow + (pixel_grid(height, width) + 0.5) * (shrink * grow - 1)
    return replace(alignment, flow=flow, residual=residual, second_shape=second.shape[:2])


def _aligned(first: np.ndarray, second: np.ndarray, settings: Align) -> tuple[float, Alignment]:
    """Return the matches' distance as a share of chance, and the alignment. A crop is aligned with its own part."""
    into, out_of = _place_of(first, second), _place_of(second, first)
    whole = (slice(0, None), slice(0, None))
    ours, theirs = Pyramid(first[out_of or whole]), Pyramid(second[into or whole])
    alignment = sift_flow(ours, theirs, **settings.model_dump(exclude={"long_side"}))
    (top, left), (down, across) = ((span.start for span in place or whole) for place in (out_of, into))
    flow = np.full((*first.shape[:2], 2), (across - left, down - top), np.float32)
    residual = np.full(first.shape[:2], np.nan, np.float32)
    flow[out_of or whole] += alignment.flow
    residual[out_of or whole] = alignment.residual
    mismatch = alignment.data / alignment.residual.size / chance_distance(ours[0], theirs[0])
    return mismatch, replace(alignment, flow=flow, residual=residual, second_shape=second.shape[:2])


def _place_of(part: np.ndarray, picture: np.ndarray) -> tuple[slice, slice] | None:
    """Locate `part` by template matching, if it is much smaller and plainly a crop. SIFT Flow cannot reach that far."""
    height, width = part.shape[:2]
    if height > picture.shape[0] or width > picture.shape[1] or part.size > 0.8 * picture.size:
        return None
    _, likeness, _, (x, y) = cv2.minMaxLoc(cv2.matchTemplate(grey(picture), grey(part), cv2.TM_CCOEFF_NORMED))
    return (slice(y, y + height), slice(x, x + width)) if likeness > _CROP_LIKENESS else None
