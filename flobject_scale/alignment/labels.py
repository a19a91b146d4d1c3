"""A labelled neighbour's vote on a picture, through SIFT Flow."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.alignment.matcher import LONG_SIDE, unaligned
from flobject_scale.alignment.result import Alignment
from flobject_scale.alignment.sift import Pyramid, chance_distance, sift_flow
from flobject_scale.vision.picture import resized, scaled

_SMOOTHNESS = 170  # a third of the usual: different scenes' parts must be free to move apart
_OUTSIDE = 1.0  # the shape error of a pixel without a match
_LAB_WEIGHTS = np.array([0.2, 0.6, 0.6], np.float32)  # lightness matters less than colour


class LabelVote(NamedTuple):
    """One neighbour's labels and matching errors, warped onto the query's pixels."""

    classes: np.ndarray  # (height, width) int; positions in the class list, and -1 where it has no say
    shape_error: np.ndarray  # float32: the descriptors' distance, as a share of chance
    colour_error: np.ndarray  # float32: the mean difference in Lab


class LabelWarper:
    """Warps neighbours' labels onto one picture, by SIFT Flow at 256 px in steps of 2 px. Threads may share it."""

    def __init__(self, picture: np.ndarray, *, aligned: bool = True) -> None:
        """Without `aligned`, each neighbour is only resized onto the picture: the control in evaluations."""
        whole = scaled(picture, LONG_SIDE / max(picture.shape[:2]))
        self._size = whole.shape[1::-1]
        self._pyramid = Pyramid(whole)
        self._aligned = aligned
        self._half_size = self._pyramid[1].shape[1::-1]
        self.picture = resized(whole, *self._half_size)  # at the size of the votes
        self._lab = cv2.cvtColor(self.picture, cv2.COLOR_RGB2Lab)

    def vote(self, neighbour: np.ndarray, classes: np.ndarray) -> LabelVote:
        """Warp a neighbour's `classes` (int32, and -1 where unlabelled) onto the picture, with each pixel's errors.

        Both pictures are compared at half size, which is level 1 of their SIFT pyramids. The shape error is a pixel's
        descriptor distance, as a share of that between random pixels.
        """
        neighbour = resized(neighbour, *self._size)
        pyramid = Pyramid(neighbour)
        if self._aligned:
            alignment = sift_flow(self._pyramid, pyramid, smoothness=_SMOOTHNESS, halvings=1)
        else:
            alignment = unaligned(self._pyramid[1], pyramid[1])
        random_distance = np.float32(chance_distance(self._pyramid[1], pyramid[1]))
        return LabelVote(
            classes=self._warp_classes(classes, alignment),
            shape_error=np.nan_to_num(alignment.residual / random_distance, nan=_OUTSIDE),
            colour_error=self._colour_error(neighbour, alignment),
        )

    def _warp_classes(self, classes: np.ndarray, alignment: Alignment) -> np.ndarray:
        """Resize and warp a neighbour's class map. It is shifted by 1 meanwhile, so that unmatched pixels get -1."""
        width, height = self._half_size
        shifted = resized((classes + 1).astype(np.uint16), width, height, cv2.INTER_NEAREST_EXACT)
        return alignment.warp(shifted).astype(np.int32) - 1

    def _colour_error(self, neighbour: np.ndarray, alignment: Alignment) -> np.ndarray:
        """Return each pixel's weighted Lab difference from the warped neighbour. An unmatched pixel gets the mean."""
        warped = alignment.warp(cv2.cvtColor(resized(neighbour, *self._half_size), cv2.COLOR_RGB2Lab))
        error = cv2.absdiff(self._lab, warped).astype(np.float32) @ _LAB_WEIGHTS
        is_unmatched = np.isnan(alignment.residual)
        error[is_unmatched] = 0 if is_unmatched.all() else error[~is_unmatched].mean()
        return error
