"""Cutting a thing out of its picture, and drawing it somewhere else."""

from typing import NamedTuple, Self

import cv2
import numpy as np

from flobject_scale.motion.clips.outlines import slices_around

_EDGE = 2  # pixels on each side of an outline, in which the thing's and the background's colours may be mixed
_COLOUR_REACH = 3.0  # pixels from which the unmixed colours are estimated
_FEATHER = 0.8  # pixels by which a mask is blurred
_LEAST_CONTRAST = 30.0  # between those colours, under which the blurred mask counts for more than they do


class Layer(NamedTuple):
    """A picture with opacity, which covers a small part of a frame."""

    pixels: np.ndarray  # (height, width, 4) uint8: RGB, and opacity
    corner: tuple[int, int]  # the x and y of its first pixel

    @classmethod
    def cut_out(cls, picture: np.ndarray, mask: np.ndarray) -> Self:
        """Cut a bool mask's thing out of an RGB picture, with a soft edge that has none of the background's colour."""
        window = slices_around(mask, 3 * _EDGE)
        colours = picture[window].astype(np.float32)
        inside = mask[window]
        core = ~grown(~inside, _EDGE)
        outside = ~grown(inside, _EDGE)
        foreground = mean_nearby(colours, core + 1e-3 * inside, _COLOUR_REACH)  # a thin part has no core
        background = mean_nearby(colours, outside + 1e-3 * ~inside, _COLOUR_REACH)

        # A pixel's opacity is how far its colour lies along the line from the background's to the foreground's.
        line = foreground - background
        prior = cv2.GaussianBlur(inside.astype(np.float32), (0, 0), _FEATHER)
        along = ((colours - background) * line).sum(axis=2) + _LEAST_CONTRAST**2 * prior
        opacity = (along / (np.square(line).sum(axis=2) + _LEAST_CONTRAST**2)).clip(0, 1)
        # It can only move the outline by a pixel or two, and must leave no gap in a striped thing.
        wide = cv2.GaussianBlur(inside.astype(np.float32), (0, 0), _EDGE * 0.75)
        opacity = opacity.clip(3 * wide - 1.9, 3 * np.maximum(wide, prior) - 0.3).clip(0, 1)[..., None]

        # Foreground estimation by blur fusion (Forte and Pitié, 2021).
        unmixed = foreground + opacity * (colours - opacity * foreground - (1 - opacity) * background)
        pixels = np.dstack([unmixed, 255 * opacity]).clip(0, 255).round().astype(np.uint8)
        return cls(pixels, (window[1].start, window[0].start))

    @classmethod
    def of_shadow(cls, darkness: np.ndarray, corner: tuple[int, int]) -> Self:
        """Return a black layer that takes away a (height, width) share of the light."""
        pixels = np.zeros((*darkness.shape, 4), np.uint8)
        pixels[..., 3] = np.rint(255 * darkness)
        return cls(pixels, corner)

    def box(self) -> np.ndarray:
        """Return the x, y, width and height of what is not transparent, in its own frame."""
        return np.add(cv2.boundingRect(np.ascontiguousarray(self.pixels[..., 3])), (*self.corner, 0, 0))

    def draw(self, frame: np.ndarray, scale: float = 1, shift: np.ndarray | tuple[float, float] = (0, 0)) -> None:
        """Draw it on an RGB frame, so that a point p of its own frame lands on `scale * p + shift`."""
        first = scale * np.array(self.corner) + shift
        last = first + scale * (np.array(self.pixels.shape[1::-1]) - 1)
        left, top = np.floor(first + 0.01).astype(int).clip(0).tolist()
        right, bottom = np.minimum(np.ceil(last - 0.01).astype(int) + 1, frame.shape[1::-1]).tolist()
        if left >= right or top >= bottom:
            return
        moved = transformed(self.pixels, scale, first - (left, top), (right - left, bottom - top))
        opacity = moved[..., 3] * np.float32(1 / 255)
        part = frame[top:bottom, left:right]
        part[:] = cv2.blendLinear(cv2.cvtColor(moved, cv2.COLOR_RGBA2RGB), part, opacity, 1 - opacity)


def transformed(picture: np.ndarray, scale: float, shift: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return a picture of that width and height, in which each point p of this one is at `scale * p + shift`."""
    matrix = np.array([[scale, 0, shift[0]], [0, scale, shift[1]]], float)
    # Linear interpolation would blur some frames more than others, which flickers.
    return cv2.warpAffine(picture, matrix, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE)


def grown(mask: np.ndarray, radius: float) -> np.ndarray:
    """Return a bool mask with all pixels within that distance of it."""
    side = 2 * round(radius) + 1
    return cv2.dilate(mask.view(np.uint8), cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))).view(bool)


def mean_nearby(values: np.ndarray, weights: np.ndarray, sigma: float) -> np.ndarray:
    """Return the weighted Gaussian mean of (height, width) or (height, width, 3) values around each pixel."""
    weights = weights.astype(np.float32)
    totals = cv2.GaussianBlur(weights, (0, 0), sigma) + np.float32(1e-12)
    if values.ndim == 3:
        weights = weights[..., None]
        totals = totals[..., None]
    return cv2.GaussianBlur(values.astype(np.float32) * weights, (0, 0), sigma) / totals
