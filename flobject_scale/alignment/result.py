"""An alignment, and how it carries pictures, masks, points and boxes from one picture to the other."""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

from flobject_scale.alignment.affine import fit_affine
from flobject_scale.vision.flow import interpolated, pixel_grid

_MOST_REMAP_SIDE = 32_766  # OpenCV's limit
_BOX_SAMPLES = 20  # along each side
_BOX_TOLERANCE = 0.15  # of a side


@dataclass(frozen=True)
class Alignment:
    """A dense correspondence between two pictures: `first(p) ~ second(p + flow(p))`.

    Attributes:
        flow: (height, width, 2) float32 on the first picture's pixels; (dx, dy).
        residual: (height, width) float32; the L1 distance between matched SIFT descriptors. NaN where a pixel has no
            counterpart: p + flow(p) is outside the second picture or, by the tokens, is nothing like it.
        confidence: (height, width) float32, from 0 for a pixel with no counterpart to 1 for a sure match.
        data, displacement, smoothness: the terms of the energy.
        second_shape: the second picture's height and width.
        mirrored: whether the flow turns the second picture from left to right.
    """

    flow: np.ndarray
    residual: np.ndarray
    confidence: np.ndarray
    data: float
    displacement: float
    smoothness: float
    second_shape: tuple[int, ...]
    mirrored: bool = False

    @property
    def energy(self) -> float:
        """What `sift_flow` minimises: the sum of the three terms."""
        return self.data + self.displacement + self.smoothness

    def warp(self, second: np.ndarray) -> np.ndarray:
        """Warp any array on the second picture's pixels onto the first's. What falls outside is 0."""
        if second.shape[:2] != self.second_shape:
            raise ValueError(f"the second picture has shape {self.second_shape}, and this array {second.shape[:2]}")
        height, width = self.second_shape
        x = np.rint(self.flow[..., 0] + np.arange(self.flow.shape[1], dtype=np.float32)).astype(np.int32)
        y = np.rint(self.flow[..., 1] + np.arange(self.flow.shape[0], dtype=np.float32)[:, None]).astype(np.int32)
        warped = second.reshape(height * width, *second.shape[2:]).take(y * width + x, axis=0, mode="clip")
        warped[(x < 0) | (x >= width) | (y < 0) | (y >= height)] = 0
        return warped

    def picture(self, second: np.ndarray) -> np.ndarray:
        """Warp the second picture onto the first for viewing. It is `warp`, with interpolation between pixels."""
        if max(*self.second_shape, *self.flow.shape[:2]) > _MOST_REMAP_SIDE:
            return self.warp(second)
        return cv2.remap(second, self.flow, None, cv2.INTER_LINEAR | cv2.WARP_RELATIVE_MAP)

    def mask(self, second: np.ndarray) -> np.ndarray:
        """Carry a mask from the second picture to the first. It is `warp`, with 0 where there is no counterpart."""
        warped = self.warp(second)
        warped[np.isnan(self.residual)] = 0
        return warped

    def points(self, points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Carry (n, 2) points from the first picture to the second. Return their (x, y) there, and (n,) confidences."""
        points = np.asarray(points, float).reshape(-1, 2)
        if not np.isfinite(points).all():
            raise ValueError("points and boxes need finite coordinates")
        height, width = self.confidence.shape
        x, y = np.rint(points).clip(0, (width - 1, height - 1)).astype(int).T
        return points + interpolated(self.flow, points), self.confidence[y, x]

    def boxes(self, boxes: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Carry (n, 4) boxes from the first picture to the second. Return the boxes there, and (n,) confidences.

        A box is x, y, width and height. It moves and grows as most of its pixels do, since its corners are usually
        background.
        """
        carried = []
        confidences = []
        fractions = (pixel_grid(_BOX_SAMPLES, _BOX_SAMPLES).reshape(-1, 2) + 0.5) / _BOX_SAMPLES
        centrality = np.exp(-4 * np.square(fractions - 0.5).sum(axis=1))
        turn = np.array([-1 if self.mirrored else 1, 1])
        for corner, size in np.asarray(boxes, float).reshape(-1, 2, 2):
            if (size <= 0).any():
                raise ValueError("a box needs a width and a height above 0")
            # A box's coordinates count from the picture's corner, and a point's from the middle of the first pixel.
            sources = corner + size * fractions
            targets, confidence = self.points(sources - 0.5)
            # The fit is in units of the box's sides, and from its middle.
            middle = corner + size / 2
            weights = (confidence + 0.01) * centrality
            matrix = fit_affine((sources - middle) / size, turn * (targets + 0.5) / size, weights, _BOX_TOLERANCE)
            new_middle = turn * matrix[:2, 2] * size
            new_size = np.abs(matrix.diagonal()[:2]) * size
            carried.append([*(new_middle - new_size / 2), *new_size])
            confidences.append(np.average(confidence, weights=centrality))
        return np.reshape(carried, (-1, 4)), np.array(confidences)
