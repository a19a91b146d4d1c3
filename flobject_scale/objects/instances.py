"""Dividing a picture's figure among the objects that the box head finds."""

import cv2
import numpy as np

from flobject_scale.objects.box_head import MASK_LEVEL, Instances
from flobject_scale.vision.picture import resized

_LEAST_SCORE_OUTSIDE = 0.1  # of an object that lies outside the figure,
_LEAST_SHARE_OUTSIDE = 0.8  # and of the best object's score
_MOST_AREA_OUTSIDE = 0.03  # of the picture; the figure misses small things, and seldom large ones
_FIGURE_LEVEL = 0.2  # the probability above which a pixel of the figure may go to an object
_SCORE_POWER = 0.5  # how much a better object is favoured where masks overlap
_LEAST_SEEN = 0.3  # of an object's mask, that no other object takes
_LEAST_PART = 0.2  # of an object's largest region, under which another region of it is dropped
_LEAST_PIXELS = 40


def divided(figure: np.ndarray, found: Instances) -> list[tuple[np.ndarray, float]]:
    """Return the (height, width) mask and the score of each object. No two masks overlap.

    An object in the `figure` takes its outline from it, as that follows the picture's edges. A small one that the
    figure lacks keeps its own.
    """
    _, scores, masks = found
    if masks is None or not len(masks):
        return []
    probabilities = [resized(mask, figure.shape[1], len(figure), cv2.INTER_LINEAR) for mask in masks]
    owners = np.zeros(figure.shape, np.uint8)
    strongest = np.zeros(figure.shape, np.float32)
    for number, probability in enumerate(probabilities):
        strength = probability * scores[number] ** _SCORE_POWER
        owners[strength > strongest] = number
        strongest = np.maximum(strongest, strength)

    least_score_outside = max(_LEAST_SCORE_OUTSIDE, _LEAST_SHARE_OUTSIDE * scores[0])
    objects = []
    for number, probability in enumerate(probabilities):
        whole = probability > MASK_LEVEL
        mask = whole & (owners == number)
        if 2 * np.count_nonzero(mask & figure) > np.count_nonzero(mask):
            mask = figure & (owners == number) & (probability > _FIGURE_LEVEL)
        elif scores[number] < least_score_outside or whole.mean() > _MOST_AREA_OUTSIDE:
            continue
        if np.count_nonzero(mask) >= max(_LEAST_SEEN * np.count_nonzero(whole), _LEAST_PIXELS):
            objects.append((_without_specks(mask), float(scores[number])))
    return objects


def _without_specks(mask: np.ndarray) -> np.ndarray:
    """Drop the regions of a mask that are much smaller than its largest."""
    _, regions, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    sizes = stats[:, cv2.CC_STAT_AREA]
    return mask & (sizes > _LEAST_PART * sizes[1:].max())[regions]
