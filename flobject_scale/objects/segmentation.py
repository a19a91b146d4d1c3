"""The objects of a working picture, from a score for each of its patches."""

from typing import NamedTuple

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt

from flobject_scale.objects.box_head import BoxHead, Instances
from flobject_scale.objects.figure import completed, figure_log_odds
from flobject_scale.objects.instances import divided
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
_RIM = np.ones((11, 11), np.uint8)  # a thinner part of a region is no object of its own
_UNCLAIMED_SCORE = 0.08  # stands in for the box score of what the box head has missed
_BOX_SHARE = 0.6  # the box score's weight in a geometric mean with the pixels' score
_LEAST_PIXEL_SCORE = 0.05


class Segmentation(NamedTuple):
    objectness: np.ndarray  # (height, width) float32, above the threshold on the objects
    instances: np.ndarray  # (height, width) uint16: 0 for none, and n for the nth best object
    scores: list[float]


class _Object(NamedTuple):
    mask: np.ndarray  # (height, width) bool
    box_score: float | None  # the box head's, if there is one


def segmented(
    scores: np.ndarray, picture: np.ndarray, tokens: Tokens | None, threshold: float, box_head: BoxHead | None = None
) -> Segmentation:
    """Segment a picture into objects, from (rows, columns) scores that are about 1 on objects and 0 elsewhere.

    The objects are found first, and each pixel's objectness is then made to be over one half on them alone. With
    another `threshold` than the usual, they are found again among the pixels whose objectness is above it. Without a
    `box_head`, each connected region is one object.
    """
    pixel_scores = resized(scores, picture.shape[1], len(picture), cv2.INTER_LINEAR)
    probability = np.zeros_like(pixel_scores)
    found = None
    objects = []
    if _has_an_object(scores):
        found = box_head.instances(tokens) if box_head and tokens else None
        figure, log_odds = _figure(scores, picture, tokens)
        objects = _objects(_without_weak(_regions(figure), pixel_scores), found)
        is_kept = np.any([np.zeros_like(figure), *(mask for mask, _ in objects)], axis=0)
        # Filled holes, dropped masks and added ones have changed sides, so the sign must follow `is_kept`.
        log_odds = np.where(is_kept, np.maximum(log_odds, _LEAST_LOG_ODDS), -np.abs(log_odds) - _LEAST_LOG_ODDS)
        probability = 0.5 + 0.5 * np.tanh(log_odds / 4)  # the sigmoid of half the log odds
    objectness = _graded(probability, pixel_scores)
    if threshold != THRESHOLD:
        is_above = objectness > threshold
        objects = [_Object(mask & is_above, box_score) for mask, box_score in _objects(_regions(is_above), found)]
    scored = ((_object_score(thing, pixel_scores), thing.mask) for thing in objects if thing.mask.any())
    ranked = sorted(scored, key=lambda pair: -pair[0])
    instances = np.zeros(objectness.shape, np.uint16)
    for number, (_, mask) in enumerate(ranked, 1):
        instances[mask] = number
    return Segmentation(objectness, instances, [score for score, _ in ranked])


def figure_regions(scores: np.ndarray, picture: np.ndarray, tokens: Tokens) -> list[np.ndarray]:
    """Return a (height, width) mask for each large connected region of a picture's figure, if it has one."""
    return _regions(_figure(scores, picture, tokens)[0]) if _has_an_object(scores) else []


def _figure(scores: np.ndarray, picture: np.ndarray, tokens: Tokens | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the mask of all of a picture's objects, and each pixel's log odds of being in it."""
    log_odds = figure_log_odds(completed(scores, tokens) if tokens else scores, picture)
    return without_holes(log_odds > 0), log_odds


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


def without_holes(figure: np.ndarray, largest: float = _LARGEST_HOLE) -> np.ndarray:
    """Fill the holes of a mask that are smaller than that share of its area."""
    _, gaps, stats, _ = cv2.connectedComponentsWithStats((~figure).view(np.uint8), connectivity=4)
    is_small = stats[:, cv2.CC_STAT_AREA] < largest * figure.sum()
    return figure | is_small[gaps]


def _regions(figure: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each large connected region of the figure."""
    _, regions, stats, _ = cv2.connectedComponentsWithStats(figure.view(np.uint8))
    large = np.flatnonzero(stats[1:, cv2.CC_STAT_AREA] >= _LEAST_AREA * figure.size) + 1
    return [regions == number for number in large]


def _objects(regions: list[np.ndarray], found: Instances | None) -> list[_Object]:
    """Divide the figure's regions among the objects that the box head has found, and add those that lie outside.

    What no such object takes is an object of its own, unless it is a mere rim or limb. That joins the nearest one.
    """
    if not regions or found is None or found.masks is None:
        return [_Object(region, None) for region in regions]
    figure = np.any(regions, axis=0)
    objects = [_Object(*pair) for pair in divided(figure, found)]
    is_taken = np.any([np.zeros_like(figure), *(mask for mask, _ in objects)], axis=0)
    for region in regions:
        rest = region & ~is_taken
        if (region & is_taken).any():
            thick_parts = _regions(cv2.morphologyEx(rest.view(np.uint8), cv2.MORPH_OPEN, _RIM).view(bool))
            objects += [_Object(part, _UNCLAIMED_SCORE) for part in thick_parts]
        else:
            objects.append(_Object(rest, _UNCLAIMED_SCORE))
    owners = np.zeros(figure.shape, np.uint16)
    for number, (mask, _) in enumerate(objects, 1):
        owners[mask] = number
    nearest = owners[tuple(distance_transform_edt(owners == 0, return_distances=False, return_indices=True))]
    owners[figure] = nearest[figure]
    return [_Object(owners == number, box_score) for number, (_, box_score) in enumerate(objects, 1)]


def _without_weak(masks: list[np.ndarray], pixel_scores: np.ndarray) -> list[np.ndarray]:
    """Drop the masks whose mean score is far below the best one's."""
    means = [_masked_mean(pixel_scores, mask) for mask in masks]
    return [mask for mask, mean in zip(masks, means, strict=True) if mean >= _LEAST_STRENGTH * max(means)]


def _object_score(thing: _Object, pixel_scores: np.ndarray) -> float:
    """Return an object's score from 0 to 1. It grows with its box's and pixels' scores, and slowly with its area."""
    area = np.count_nonzero(thing.mask) / thing.mask.size
    mean = max(_masked_mean(pixel_scores, thing.mask), 0)
    score = np.tanh(mean * (area / _USUAL_AREA) ** _AREA_POWER)
    if thing.box_score is not None:
        score = thing.box_score**_BOX_SHARE * max(score, _LEAST_PIXEL_SCORE) ** (1 - _BOX_SHARE)
    return round(float(score), 4)


def _masked_mean(values: np.ndarray, mask: np.ndarray) -> float:
    return cv2.mean(values, mask.view(np.uint8))[0]
