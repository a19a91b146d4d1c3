"""A labelled neighbour's vote on a picture, through SIFT Flow."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.matcher import LONG_SIDE, chance_distance, unaligned
from flobject_scale.vision.picture import resized, scaled
from flobject_scale.vision.siftflow.align import Pyramid, sift_flow

_SMOOTHNESS = 170  # a third of the usual: different scenes' parts must be free to move apart
_OUTSIDE = 1.0  # the shape error of a pixel without a match


class Vote(NamedTuple):
    """One neighbour's labels and matching errors, warped onto the query's pixels."""

    classes: np.ndarray  # (height, width) int; positions in the class list, and -1 where it has no say
    shape_error: np.ndarray  # float32: the descriptors' distance, as a share of chance
    colour_error: np.ndarray  # float32: the mean difference in Lab


class LabelWarper:
    """Warps neighbours' labels onto one picture, by SIFT Flow at 256 px in steps of 2 px. Threads may share it."""

    def __init__(self, picture: np.ndarray, *, aligned: bool = True) -> None:
        whole = scaled(picture, LONG_SIDE / max(picture.shape[:2]))
        self._size = whole.shape[1::-1]
        self._pyramid = Pyramid(whole)
        self._aligned = aligned
        self._half_size = self._pyramid[1].shape[1::-1]
        self.picture = resized(whole, *self._half_size)
        self._lab = cv2.cvtColor(self.picture, cv2.COLOR_RGB2Lab)

    def vote(self, neighbour: np.ndarray, classes: np.ndarray) -> Vote:
        """Warp a neighbour's `classes` (int32, and -1 where unlabelled) onto the picture, with each pixel's errors."""
        neighbour = resized(neighbour, *self._size)
        ours = self._pyramid
        theirs = Pyramid(neighbour)
        alignment = (
            sift_flow(ours, theirs, smoothness=_SMOOTHNESS, halvings=1)
            if self._aligned
            else unaligned(ours[1], theirs[1])
        )
        lab = alignment.warp(cv2.cvtColor(resized(neighbour, *self._half_size), cv2.COLOR_RGB2Lab))
        outside = np.isnan(alignment.residual)
        colour_error = cv2.absdiff(self._lab, lab).astype(np.float32) @ np.array([0.2, 0.6, 0.6], np.float32)
        colour_error[outside] = colour_error[~outside].mean() if not outside.all() else 0
        half_classes = resized(
            (classes + 1).astype(np.uint16), self._half_size[0], self._half_size[1], cv2.INTER_NEAREST_EXACT
        )
        shape_error = np.nan_to_num(alignment.residual / np.float32(chance_distance(ours[1], theirs[1])), nan=_OUTSIDE)
        return Vote(alignment.warp(half_classes).astype(np.int32) - 1, shape_error, colour_error)
