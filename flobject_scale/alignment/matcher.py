"""Aligning a query with its neighbours, and judging how well that went."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import cv2
import joblib
import numpy as np

from flobject_scale.vision.picture import scaled
from flobject_scale.vision.siftflow.align import Alignment, Pyramid, proportional_flow, residuals, sift_flow

Item = TypeVar("Item")
Result = TypeVar("Result")

LONG_SIDE = 256
_COLOUR_WEIGHT = 0.002  # for each level of mean difference in Lab
_CHANCE_SAMPLES = 1024


@dataclass(frozen=True)
class AlignedPair:
    """A query and one neighbour, aligned by SIFT Flow."""

    query: np.ndarray  # both pictures at the size at which they were aligned
    neighbour: np.ndarray
    alignment: Alignment
    score: float  # 1 for the same picture, and about 0 for one that matches no better than chance


class Matcher:
    """Aligns one query with its neighbours by SIFT Flow, and scores each fit. Threads may share it."""

    def __init__(self, query: np.ndarray, *, aligned: bool = True) -> None:
        """Without `aligned`, the flow only stretches one picture over the other: the control in evaluations."""
        self._query = query
        self._aligned = aligned
        self._pyramids: dict[tuple[int, ...], Pyramid] = {}  # the query's, for each size that it has been fitted to
        self._lock = threading.Lock()

    def match(self, neighbour: np.ndarray) -> AlignedPair:
        """Align the query with a neighbour, an RGB picture of any size, and score the fit."""
        neighbour = _fitted(neighbour, LONG_SIDE, LONG_SIDE)
        # Fitted inside the neighbour, a query that is a crop of it along one side comes out at the same scale.
        query = _fitted(self._query, neighbour.shape[1], neighbour.shape[0])
        with self._lock:
            if query.shape not in self._pyramids:
                self._pyramids[query.shape] = Pyramid(query)
        ours = self._pyramids[query.shape]
        theirs = Pyramid(neighbour)
        alignment = sift_flow(ours, theirs) if self._aligned else unaligned(ours[0], theirs[0])
        score = _score(query, neighbour, alignment, chance_distance(ours[0], theirs[0]))
        return AlignedPair(query, neighbour, alignment, score)


def on_all_cores(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Map a function over items with a thread for each CPU, and return the results in order."""
    with ThreadPoolExecutor(joblib.cpu_count()) as threads:
        return list(threads.map(function, items))


def _fitted(picture: np.ndarray, width: int, height: int) -> np.ndarray:
    """Scale a picture up or down until it just fits a width and a height."""
    return scaled(picture, min(width / picture.shape[1], height / picture.shape[0]))


def unaligned(ours: np.ndarray, theirs: np.ndarray) -> Alignment:
    """Return the alignment that merely stretches one descriptor image over the other."""
    flow = proportional_flow(ours.shape, theirs.shape)
    residual = residuals(ours, theirs, flow)
    return Alignment(flow.astype(np.float32), residual, float(np.nansum(residual)), 0.0, 0.0, theirs.shape[:2])


def chance_distance(ours: np.ndarray, theirs: np.ndarray) -> float:
    """Return the mean distance between descriptors at unrelated places of two images (height, width, depth)."""
    random = np.random.default_rng(0)
    first, second = (random.choice(image.reshape(-1, image.shape[2]), _CHANCE_SAMPLES) for image in (ours, theirs))
    return max(cv2.norm(first, second, cv2.NORM_L1) / _CHANCE_SAMPLES, 1.0)


def _score(query: np.ndarray, neighbour: np.ndarray, alignment: Alignment, chance: float) -> float:
    """Score a fit by its residual as a share of chance. Raw energy favours plain pictures, which match anything."""
    inside = ~np.isnan(alignment.residual)
    if not inside.any():
        return 0.0
    ours, theirs = (cv2.cvtColor(picture, cv2.COLOR_RGB2Lab) for picture in (query, alignment.warp(neighbour)))
    mismatch = alignment.residual[inside].mean() / chance + _COLOUR_WEIGHT * cv2.absdiff(ours, theirs)[inside].mean()
    # A sliver of overlap, or a strip a few pixels high, can be matched anywhere.
    overlap_weight = min(2 * inside.mean(), 1)
    size_weight = min(min(inside.shape) / 32, 1)
    return float((1 - mismatch) * overlap_weight * size_weight)
