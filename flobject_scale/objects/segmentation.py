"""The objects of a working picture, from a score for each of its patches."""

from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.objects.figure import completed, figure_log_odds
from flobject_scale.objects.instances import split_region
from flobject_scale.vision.picture import resized
from flobject_scale.vision.tokens import Tokens

THRESHOLD = 0.5
_LEAST_CONTRAST = 0.47  # a picture has an object if its best scores are this far above its others,
_SURE_SCORE = 0.9  # or this high
_LEAST_AREA = 0.002  # of the picture
_LEAST_STRENGTH = 0.5  # of an object's mean score, as a share of the picture's best object's
_LARGEST_HOLE = 0.02  # of the figure's area, that is filled
_USUAL_AREA = 0.2  # of the picture
_AREA_POWER = 0.17  # by which a score grows with area, as small regions are less often whole objects
_LEAST_LOG_ODDS = 0.01  # by which a pixel is kept on its side of even odds


class Segmentation(NamedTuple):
    objectness: np.ndarray  # (height, width) float32, above the threshold on the objects
    instances: np.ndarray  # (height, width) uint16: 0 for none, and n for the nth best object
    scores: list[float]


def segmented(scores: np.ndarray, picture: np.ndarray, tokens: Tokens | None, threshold: float) -> Segmentation:
    """Segment a picture into objects, from (rows, columns) scores that are about 1 on objects and 0 elsewhere.

    The objects are found first, and each pixel's objectness is then made to be over one half on them alone. With
    another `threshold` than the usual, they are found again as the regions whose objectness is above it.
    """
    pixel_scores = resized(scores, picture.shape[1], len(picture), cv2.INTER_LINEAR)
    probability = np.zeros_like(pixel_scores)
    masks = []
    if _has_an_object(scores):
        figure, log_odds = _figure(scores, picture, tokens)
        masks = _without_weak(_object_masks(figure, tokens), pixel_scores)
        is_kept = np.any([np.zeros_like(figure), *masks], axis=0)
        # Filled holes and dropped masks have changed sides, so the sign must follow `is_kept`.
        log_odds = np.where(is_kept, np.maximum(log_odds, _LEAST_LOG_ODDS), -np.abs(log_odds) - _LEAST_LOG_ODDS)
        probability = 0.5 + 0.5 * np.tanh(log_odds / 4)  # the sigmoid of half the log odds
    objectness = _graded(probability, pixel_scores)
    if threshold != THRESHOLD:
        masks = _object_masks(objectness > threshold, tokens)
    ranked = sorted(((_object_score(mask, pixel_scores), mask) for mask in masks), key=lambda pair: -pair[0])
    instances = np.zeros(objectness.shape, np.uint16)
    for number, (_, mask) in enumerate(ranked, 1):
        instances[mask] = number
    return Segmentation(objectness, instances, [score for score, _ in ranked])


def figure_regions(scores: np.ndarray, picture: np.ndarray, tokens: Tokens) -> list[np.ndarray]:
    """Return a (height, width) mask for each large connected region of a picture's figure, if it has one."""
    return _object_masks(_figure(scores, picture, tokens)[0], None) if _has_an_object(scores) else []


def _figure(scores: np.ndarray, picture: np.ndarray, tokens: Tokens | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of all of a picture's objects, and each pixel's log odds of being in it."""
    log_odds = figure_log_odds(completed(scores, tokens) if tokens else scores, picture)
    return _without_holes(log_odds > 0), log_odds


def _graded(probability: np.ndarray, pixel_scores: np.ndarray) -> np.ndarray:
    """Return each pixel's objectness: its probability of being figure, moved toward one half where its score disagrees.

    No pixel crosses one half. The probabilities are mostly near 0 or 1, so this is what ranks the pixels on each side.
    """
    squashed_scores = 0.5 + 0.5 * np.tanh(2 * pixel_scores - 1)  # from 0 to 1
    support = np.where(probability > 0.5, squashed_scores, 1 - squashed_scores)
    return (0.5 + (probability - 0.5) * support).astype(np.float32)


def _has_an_object(scores: np.ndarray) -> bool:
    """Tell whether (rows, columns) scores have a peak that is high, or stands well above their lower quartile."""
    peak = cv2.GaussianBlur(scores, (0, 0), 1).max()
    return bool(peak - np.quantile(scores, 0.25) > _LEAST_CONTRAST or peak > _SURE_SCORE)


def _without_holes(figure: np.ndarray) -> np.ndarray:
    """Fill the small holes of a mask."""
    _, gaps, stats, _ = cv2.connectedComponentsWithStats((~figure).view(np.uint8), connectivity=4)
    is_small = stats[:, cv2.CC_STAT_AREA] < _LARGEST_HOLE * figure.sum()
    return figure | is_small[gaps]


def _object_masks(figure: np.ndarray, tokens: Tokens | None) -> list[np.ndarray]:
    """Return a mask for each large connected region of the figure. With tokens, touching objects are split too."""
    _, regions, stats, _ = cv2.connectedComponentsWithStats(figure.view(np.uint8))
    large = np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= _LEAST_AREA * figure.size) + 1
    masks = [regions == number for number in large]
    if not tokens:
        return masks
    patches = tokens.patches()
    return [part for mask in masks for part in split_region(mask, patches)]


def _without_weak(masks: list[np.ndarray], pixel_scores: np.ndarray) -> list[np.ndarray]:
    """Drop the masks whose mean score is far below the best one's."""
    means = [_masked_mean(pixel_scores, mask) for mask in masks]
    return [mask for mask, mean in zip(masks, means, strict=True) if mean >= _LEAST_STRENGTH * max(means)]


def _object_score(mask: np.ndarray, pixel_scores: np.ndarray) -> float:
    """Return an object's score from 0 to 1, which grows with its pixels' mean score and slowly with its area."""
    area = np.count_nonzero(mask) / mask.size
    mean = max(_masked_mean(pixel_scores, mask), 0)
    return round(float(np.tanh(mean * (area / _USUAL_AREA) ** _AREA_POWER)), 4)


def _masked_mean(values: np.ndarray, mask: np.ndarray) -> float:
    return cv2.mean(values, mask.view(np.uint8))[0]
