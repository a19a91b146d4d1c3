"""The objects of a working picture, from a score for each of its patches."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.figure import completed, figure_of
from flobject_scale.objects.instances import parts_of
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

THRESHOLD = 0.5
_LEAST_CONTRAST, _SURE = 0.47, 0.9  # a picture has an object if its best scores are so far above its others, or so high
_LEAST_AREA = 0.002  # of the picture
_LEAST_STRENGTH = 0.5  # of an object's mean score, beside that of the picture's best
_LARGEST_HOLE = 0.02  # of the figure's area, that is filled
_USUAL_AREA, _AREA_POWER = 0.2, 0.17  # small regions are less often whole objects


class Segmentation(NamedTuple):
    objectness: np.ndarray  # (height, width) float32, above the threshold on the objects
    instances: np.ndarray  # (height, width) uint16: 0 for none, and n for the nth best object
    scores: list[float]


def segmented(scores: np.ndarray, picture: np.ndarray, tokens: Tokens | None, threshold: float) -> Segmentation:
    """Return the objects that a grid of scores points to. The scores are about 1 on objects and 0 elsewhere."""
    strength = resized(scores, picture.shape[1], len(picture), cv2.INTER_LINEAR)
    belief, masks = np.zeros_like(strength), []
    if _has_an_object(scores):
        odds = figure_of(completed(scores, tokens) if tokens else scores, picture)
        figure = _without_holes(odds > 0)
        masks = _strong(_masks(figure, tokens), strength)
        kept = np.any([np.zeros_like(figure), *masks], axis=0)
        belief = 0.5 + 0.5 * np.tanh(np.where(kept, np.maximum(odds, 0.01), -np.abs(odds) - 0.01) / 4)
    # The decision sets the side of one half, and the patches' own scores order the pixels on each side.
    rank = 0.5 + 0.5 * np.tanh(2 * strength - 1)
    objectness = (0.5 + (belief - 0.5) * np.where(belief > 0.5, rank, 1 - rank)).astype(np.float32)
    if threshold != THRESHOLD:
        masks = _masks(objectness > threshold, tokens)
    ranked = sorted(((_score(mask, strength), mask) for mask in masks), key=lambda pair: -pair[0])
    instances = np.zeros(objectness.shape, np.uint16)
    for number, (_, mask) in enumerate(ranked, 1):
        instances[mask] = number
    return Segmentation(objectness, instances, [score for score, _ in ranked])


def _has_an_object(scores: np.ndarray) -> bool:
    peak = cv2.GaussianBlur(scores, (0, 0), 1).max()
    return bool(peak - np.quantile(scores, 0.25) > _LEAST_CONTRAST or peak > _SURE)


def _without_holes(figure: np.ndarray) -> np.ndarray:
    _, gaps, stats, _ = cv2.connectedComponentsWithStats((~figure).view(np.uint8), connectivity=4)
    return figure | (stats[:, cv2.CC_STAT_AREA] < _LARGEST_HOLE * figure.sum())[gaps]


def _masks(figure: np.ndarray, tokens: Tokens | None) -> list[np.ndarray]:
    _, regions, stats, _ = cv2.connectedComponentsWithStats(figure.view(np.uint8))
    large = np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= _LEAST_AREA * figure.size) + 1
    patches = tokens.patches() if tokens else None
    return [part for n in large for part in ([regions == n] if patches is None else parts_of(regions == n, patches))]


def _strong(masks: list[np.ndarray], strength: np.ndarray) -> list[np.ndarray]:
    means = [_mean(strength, mask) for mask in masks]
    return [mask for mask, mean in zip(masks, means, strict=True) if mean >= _LEAST_STRENGTH * max(means)]


def _score(mask: np.ndarray, strength: np.ndarray) -> float:
    area = np.count_nonzero(mask) / mask.size
    return round(float(np.tanh(max(_mean(strength, mask), 0) * (area / _USUAL_AREA) ** _AREA_POWER)), 4)


def _mean(values: np.ndarray, mask: np.ndarray) -> float:
    return cv2.mean(values, mask.view(np.uint8))[0]
