"""The shadow that a thing casts on the ground, which must move with it."""

import cv2
import numpy as np

from flobject_scale.motion.clips.layers import Layer, grown, mean_nearby
from flobject_scale.motion.clips.outlines import slices_around
from flobject_scale.vision.picture import grey

# Where a shadow is looked for, in the thing's heights or widths:
_ABOVE_FOOT = 0.35
_BELOW_FOOT = 0.25
_BESIDE = 0.8
_LIT_QUANTILE = 0.6  # of the ground's brightness in a row, which is taken to be in the light
_DARKER = 0.7  # than that, from which a pixel may be in shadow
_BRIGHTER = 1.35
_LEAST_PLAIN = 0.8  # of the other ground, that must lie between those two
_SMOOTHING = 1.5  # pixels
_THINNEST = np.ones((5, 5), np.uint8)  # a thinner dark thing is more likely a rail or a gap
_MOST_AREA = 0.9  # of the thing's
_MOST_OPEN = 0.12  # of a shadow's outline, that may lie on the border of where it is looked for
_SOLE = 0.05  # of the thing's height, that is taken to touch the ground
_PENUMBRA = 0.012  # of the picture's long side
_OVAL_FLATNESS = 0.09  # half of an invented shadow's height, in the thing's widths
_OVAL_DARKNESS = 0.5


def shadow_of(picture: np.ndarray, mask: np.ndarray, figure: np.ndarray) -> np.ndarray:
    """Return the (height, width) mask of a thing's shadow, which may be empty. `figure` is the mask of all things.

    A shadow is a patch of ground that touches the thing's lower part, is darker than the rest of its rows, and ends
    nearby. A dark area that goes on, or lies among clutter, is more likely a thing.
    On plain ground, what is right at the foot always counts.
    """
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    foot = y + height
    rows = slice(round(foot - _ABOVE_FOOT * height), round(foot + _BELOW_FOOT * height))
    columns = slice(max(round(x - _BESIDE * width), 0), round(x + (1 + _BESIDE) * width))
    shadow = np.zeros_like(mask)
    is_ground = ~grown(figure, 1)[rows, columns]
    if foot == len(mask) or not is_ground.any():
        return shadow

    brightness = mean_nearby(grey(picture)[rows, columns], is_ground, _SMOOTHING)
    lit = _lit_brightness(brightness, is_ground)
    is_dark = is_ground & (brightness < _DARKER * lit)
    is_dark = cv2.morphologyEx(is_dark.view(np.uint8), cv2.MORPH_OPEN, _THINNEST)
    count, regions = cv2.connectedComponents(is_dark)
    is_border = np.pad(np.zeros(np.maximum(np.subtract(regions.shape, 2), 0), bool), 1, constant_values=True)
    is_outline = (is_dark > 0) & grown(is_ground & (is_dark == 0), 1)

    def pixels_in(part: np.ndarray) -> np.ndarray:
        return np.bincount(regions[part], minlength=count)

    touches = pixels_in(grown(mask[rows, columns], 4)) > 0
    is_small = pixels_in(is_ground) < _MOST_AREA * np.count_nonzero(mask)
    ends = pixels_in(is_border[: len(regions), : regions.shape[1]]) <= _MOST_OPEN * pixels_in(is_outline)
    if columns.start > 0:
        ends[regions[:, 0]] = False
    if columns.stop < mask.shape[1]:
        ends[regions[:, -1]] = False
    is_shadow = touches & is_small & ends
    is_shadow[0] = False
    others = (brightness / (lit + 1))[is_ground & ~is_shadow[regions]]
    if np.count_nonzero((others > _DARKER) & (others < _BRIGHTER)) < _LEAST_PLAIN * len(others):
        return shadow
    sole = round(foot - _SOLE * height)
    shadow[sole:] = mask[sole:]
    shadow = grown(shadow, _PENUMBRA * max(mask.shape))
    shadow[rows, columns] |= is_shadow[regions]
    return grown(shadow, _PENUMBRA * max(mask.shape))


def shadow_layer(picture: np.ndarray, background: np.ndarray, shadow: np.ndarray, figure: np.ndarray) -> Layer:
    """Return the layer that darkens a filled-in background as much as the picture is darker, inside a shadow's mask."""
    window = slices_around(shadow, 4 * _SMOOTHING)
    is_ground = ~figure[window]
    shaded, lit = (mean_nearby(grey(each[window]), is_ground, _SMOOTHING) + 1 for each in (picture, background))
    darkness = (1 - shaded / lit).clip(0, 1) * cv2.GaussianBlur(shadow[window].astype(np.float32), (0, 0), _SMOOTHING)
    return Layer.of_shadow(darkness, (window[1].start, window[0].start))


def contact_shadow(box: np.ndarray) -> Layer:
    """Return a soft oval shadow under a thing with that x, y, width and height."""
    x, y, width, height = box
    radii = np.array([width / 2, max(_OVAL_FLATNESS * width, 2)])
    centre = np.array([x + width / 2, y + height - radii[1] / 2])
    left, top = np.floor(centre - 2 * radii).astype(int).tolist()
    across = (left + np.arange(4 * radii[0]) - centre[0]) / radii[0]
    down = (top + np.arange(4 * radii[1]) - centre[1]) / radii[1]
    return Layer.of_shadow(_OVAL_DARKNESS * np.exp(-(np.add.outer(down**2, across**2) ** 1.5)), (left, top))


def _lit_brightness(brightness: np.ndarray, is_ground: np.ndarray) -> np.ndarray:
    """Return the brightness of the lit ground in each row, as (rows, 1)."""
    ordered = np.sort(np.where(is_ground, brightness, np.inf), axis=1)
    counts = is_ground.sum(axis=1, keepdims=True)
    by_row = np.take_along_axis(ordered, (_LIT_QUANTILE * counts).astype(int), axis=1)
    return mean_nearby(np.where(counts > 0, by_row, 0), counts, len(by_row) / 12)
