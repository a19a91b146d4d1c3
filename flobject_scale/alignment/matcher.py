"""Aligning a query with its neighbours, and judging how well that went."""

import threading
from dataclasses import dataclass

import cv2
import numpy as np

from flobject_scale.alignment.result import Alignment
from flobject_scale.alignment.sift import Pyramid, chance_distance, proportional_flow, rated, sift_flow
from flobject_scale.settings import Align
from flobject_scale.vision.picture import resized, scaled

LONG_SIDE = 256
_COLOUR_WEIGHT = 0.002  # for each level of mean difference in Lab
_ENOUGH_SIDE = 32  # pixels; a narrower picture's score is scaled down
_ENOUGH_OVERLAP = 0.5  # the share of the query's pixels with a match, below which its score is scaled down


@dataclass(frozen=True)
class AlignedPair:
    """A query and one neighbour, aligned by SIFT Flow."""

    query: np.ndarray  # both pictures at the size at which they were aligned
    neighbour: np.ndarray
    alignment: Alignment
    score: float  # 1 for the same picture, and about 0 for one that matches no better than chance


class Matcher:
    """Aligns one query with its neighbours by SIFT Flow, and scores each fit. Threads may share it."""

    def __init__(self, query: np.ndarray, *, aligned: bool = True, halvings: int = 0) -> None:
        """Without `aligned`, the flow only stretches one picture over the other: the control in evaluations.

        `halvings` stops so many levels short of single pixels, for speed. Results are then at that level's size.
        """
        self._query = query
        self._aligned = aligned
        self._halvings = halvings
        self._pyramids: dict[tuple[int, ...], Pyramid] = {}  # the query's, for each size that it has been fitted to
        self._lock = threading.Lock()

    def match(self, neighbour: np.ndarray) -> AlignedPair:
        """Align the query with a neighbour, an RGB picture of any size, and score the fit."""
        neighbour = _fitted(neighbour, LONG_SIDE, LONG_SIDE)
        # The query is scaled to fit inside the neighbour. If it is, say, a 4:3 crop of it, both then have one scale.
        query = _fitted(self._query, neighbour.shape[1], neighbour.shape[0])
        with self._lock:
            if query.shape not in self._pyramids:
                self._pyramids[query.shape] = Pyramid(query)
        query_pyramid = self._pyramids[query.shape]
        neighbour_pyramid = Pyramid(neighbour)
        query_sift = query_pyramid[self._halvings]
        neighbour_sift = neighbour_pyramid[self._halvings]
        if self._aligned:
            alignment = sift_flow(query_pyramid, neighbour_pyramid, halvings=self._halvings)
        else:
            alignment = unaligned(query_sift, neighbour_sift)
        query = resized(query, *query_sift.shape[1::-1])
        neighbour = resized(neighbour, *neighbour_sift.shape[1::-1])
        score = _score(query, neighbour, alignment, chance_distance(query_sift, neighbour_sift), self._halvings)
        return AlignedPair(query, neighbour, alignment, score)


def _fitted(picture: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scale a picture up or down until it just fits a width and a height."""
    return scaled(picture, min(width / picture.shape[1], height / picture.shape[0]))


def unaligned(first: np.ndarray, second: np.ndarray) -> Alignment:
    """Return the alignment that merely stretches one (height, width, depth) descriptor image over the other."""
    return rated(first, second, proportional_flow(first.shape, second.shape), Align())


def _score(query: np.ndarray, neighbour: np.ndarray, alignment: Alignment, chance: float, halvings: int) -> float:
    """Score an alignment from 1, for equal pictures, to about 0, by how well its descriptors and colours match.

    `chance` is the descriptors' distance at random places. SIFT Flow's own energy would favour plain pictures, which
    match anything.
    """
    has_match = ~np.isnan(alignment.residual)
    if not has_match.any():
        return 0.0
    query_lab = cv2.cvtColor(query, cv2.COLOR_RGB2Lab)
    warped_lab = cv2.cvtColor(alignment.warp(neighbour), cv2.COLOR_RGB2Lab)
    colour_difference = cv2.absdiff(query_lab, warped_lab)[has_match].mean()
    mismatch = alignment.residual[has_match].mean() / chance + _COLOUR_WEIGHT * colour_difference
    # A sliver of overlap, or a strip a few pixels high, can be matched anywhere.
    overlap_weight = min(has_match.mean() / _ENOUGH_OVERLAP, 1)
    size_weight = min(min(has_match.shape) * 2**halvings / _ENOUGH_SIDE, 1)
    return float((1 - mismatch) * overlap_weight * size_weight)
