"""SIFT Flow between two pictures of any sizes, in their own pixels."""

from dataclasses import replace

import cv2
import numpy as np

from flobject_scale.settings import Align
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized, scaled
from flobject_scale.vision.siftflow.align import Alignment, sift_flow


def align_pictures(first: np.ndarray, second: np.ndarray, settings: Align) -> Alignment:
    """Both are shrunk to the settings' long side at most, and the energy is that of the shrunken pair.

    Dense SIFT has one scale. A picture of another size may be a crop or a resized copy, so both readings are tried.
    """
    long_side, weights = settings.long_side, settings.model_dump(exclude={"long_side"})
    sides = [max(picture.shape[:2]) for picture in (first, second)]
    together, apart = min(long_side / max(sides), 1), min(long_side, *sides)
    readings = [(together, together)]
    if max(sides) > 1.1 * min(sides):
        readings.append((apart / sides[0], apart / sides[1]))
    tried = []
    for scales in readings:
        small = [scaled(picture, scale) for picture, scale in zip((first, second), scales, strict=True)]
        alignment = sift_flow(small[0], small[1], **weights)
        tried.append((alignment.energy / alignment.residual.size, alignment, small[1].shape))
    _, alignment, shape = min(tried, key=lambda reading: reading[0])
    if alignment.residual.shape == first.shape[:2] and shape == second.shape:
        return alignment

    height, width = first.shape[:2]
    shrink, grow = (
        np.divide(alignment.residual.shape[::-1], (width, height)),
        np.divide(second.shape[1::-1], shape[1::-1]),
    )
    flow, residual = (
        resized(plane, width, height, cv2.INTER_NEAREST_EXACT) for plane in (alignment.flow, alignment.residual)
    )
    centres = pixel_grid(height, width) + np.float32(0.5)
    flow = flow * grow.astype(np.float32) + centres * (shrink * grow - 1).astype(np.float32)
    return replace(alignment, flow=flow, residual=residual)
