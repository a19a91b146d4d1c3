"""The fine levels of an alignment, on dense SIFT."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.affine import corners_of, mapped, shift
from flobject_scale.alignment.coarse import CoarseAlignment
from flobject_scale.alignment.crops import Region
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
from flobject_scale.settings import Align
from flobject_scale.vision.flow import pixel_grid
from flobject_scale.vision.picture import resized

_MARGIN = 0.25  # of the first picture's sides: how much more of the second is searched around it
_EDGE = 11  # pixels; a descriptor's side
_LIKELY = 0.5  # the confidence from which a match counts
_UNLIKE = 0.1  # the confidence below which a pixel has no counterpart in a different scene


class Pair(NamedTuple):
    """Two pictures at one scale, with the affine maps between them and from each to its original."""

    first: np.ndarray
    second: np.ndarray
    between: np.ndarray  # from the first to the second
    to_first: np.ndarray
    to_second: np.ndarray
    region: Region  # the part of the first original that `first` shows


def refined(pair: Pair, coarse: CoarseAlignment, weights: Align) -> Alignment:
    """Solve the fine levels, and return the alignment of the pair's two pictures."""
    canvas = _Canvas(pair)
    if not coarse.matches:
        on_canvas = _by_sift(canvas, weights)
    elif coarse.needs_sift:
        on_canvas = _by_tokens_and_sift(canvas, coarse, weights)
    else:
        on_canvas = _by_tokens(canvas, coarse, weights)
    positions = mapped(canvas.to_second, canvas.grid + on_canvas.flow)
    is_outside = _is_outside(positions, pair.second.shape)
    return replace(
        on_canvas,
        flow=positions - canvas.grid,
        residual=np.where(is_outside, np.float32(np.nan), on_canvas.residual),
        confidence=np.where(is_outside, np.float32(0), on_canvas.confidence),
        second_shape=pair.second.shape[:2],
        mirrored=coarse.is_mirrored,
    )


class _Canvas:
    """A pair's second picture, resampled into the first's frame as far as it lies in or near that.

    A pixel is *at rest* if its flow onto the canvas is `origin`, which is where the affine map alone puts it.
    """

    def __init__(self, pair: Pair) -> None:
        size = np.array(pair.first.shape[1::-1])
        corners = mapped(np.linalg.inv(pair.between), corners_of(pair.second.shape)) + 0.5
        ends = np.clip([corners.min(axis=0), corners.max(axis=0)], -_MARGIN * size, (1 + _MARGIN) * size)
        (left, top), (right, bottom) = np.rint(ends).astype(int).tolist()
        self.pair = pair
        self.grid = pixel_grid(*pair.first.shape[:2])
        self.origin = (-left, -top)
        self.to_second = pair.between @ shift(left, top)
        resampled = cv2.warpAffine(
            pair.second,
            self.to_second[:2],
            (max(right - left, 1), max(bottom - top, 1)),
            flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
            borderMode=cv2.BORDER_REPLICATE,
        )
        self.source = Pyramid(pair.first)
        self.target = Pyramid(resampled)

    def token_flow(self, coarse: CoarseAlignment) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens' (height, width, 2) flow onto the canvas, and its confidence."""
        in_original, confidence = coarse.by_tokens(self.grid.shape[:2])
        return mapped(np.linalg.inv(self.pair.to_second @ self.to_second), in_original) - self.grid, confidence

    @cached_property
    def fits_at_rest(self) -> np.ndarray:
        """(height, width) bool: whether SIFT matches each of the first picture's pixels well at rest."""
        source = self.source[1]
        target = self.target[1]
        flow = np.broadcast_to(np.rint(np.divide(self.origin, 2)).astype(int), (*source.shape[:2], 2))
        confidence = confidence_of(residuals(source, target, flow), chance_distance(source, target))
        height, width, _ = self.grid.shape
        return resized(confidence, width, height, cv2.INTER_LINEAR) > _LIKELY

    def without_false_matches(self, alignment: Alignment, is_doubtful: np.ndarray) -> Alignment:
        """Put the pixels that the second picture does not show back at rest, which is outside it.

        The solver has matched them to something else. That shows if the match is doubtful, or if its place already
        belongs to a pixel at rest. A thing that has moved into view passes both tests.
        """
        is_beyond = _is_outside(mapped(self.pair.between, self.grid), self.pair.second.shape)
        if not is_beyond.any():
            return alignment
        rivals = self.grid + alignment.flow - np.array(self.origin, np.float32)
        # SIFT fits poorly along the second picture's edge, where false matches gather.
        is_claimed = cv2.dilate(self.fits_at_rest.view(np.uint8), np.ones((_EDGE, _EDGE), np.uint8))
        is_taken = cv2.remap(is_claimed, rivals, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE) > 0
        flow = alignment.flow.copy()
        flow[is_beyond & (is_doubtful | is_taken)] = self.origin
        return replace(alignment, flow=flow)


def _by_sift(canvas: _Canvas, weights: Align) -> Alignment:
    """Let SIFT decide every level."""
    alignment = coarse_to_fine(canvas.source, canvas.target, weights, origin=canvas.origin)
    return canvas.without_false_matches(alignment, alignment.confidence < _LIKELY)


def _by_tokens_and_sift(canvas: _Canvas, coarse: CoarseAlignment, weights: Align) -> Alignment:
    """Refine the tokens' flow by SIFT, for two views of one scene."""
    assert coarse.matches
    flow, token_confidence = canvas.token_flow(coarse)
    flow[canvas.fits_at_rest] = canvas.origin
    patch_side = max(len(flow) / len(coarse.matches.patches.offsets), 1)
    start = Start(flow, patch_side)
    alignment = coarse_to_fine(canvas.source, canvas.target, weights, start=start, origin=canvas.origin)
    return canvas.without_false_matches(alignment, np.maximum(alignment.confidence, token_confidence) < _LIKELY)


def _by_tokens(canvas: _Canvas, coarse: CoarseAlignment, weights: Align) -> Alignment:
    """Keep the tokens' flow, for different scenes. SIFT would pull like parts apart, to line up unlike textures."""
    flow, confidence = canvas.token_flow(coarse)
    alignment = rated(canvas.source[0], canvas.target[0], flow, weights, canvas.origin)
    alignment.residual[confidence < _UNLIKE] = np.nan
    return replace(alignment, confidence=confidence)


def _is_outside(positions: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Tell for each of (height, width, 2) positions whether it is outside a picture of that shape."""
    return cv2.inRange(positions, (-0.5, -0.5), (shape[1] - 0.5, shape[0] - 0.5)) == 0
