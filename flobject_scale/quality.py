"""The built-in columns. They are written as a user's are, and the table of shots keeps their values."""

from collections.abc import Mapping

import cv2
import numpy as np

from flobject_scale.stages.columns import Frames, column
from flobject_scale.vision.picture import Box, grey, halved, resized, working_size
from flobject_scale.vision.text import share_under_text

_LINES = 256  # at which pictures are judged

_MIDDLE = Box(0.06, 0.12, 0.94, 0.78)  # subtitles and logos mostly lie outside it
_PLAIN = 3  # the deviation, in grey levels, of a part with nothing in it
_TILE = 32  # pixels a side
_SHARPEST_TILES = 10
_NOISE = 10  # in squared grey levels
_CURVATURE = np.array([1, 0, -2, 0, 1], np.float32) / 4
_SLOPE = np.array([-1, -2, -1, 0, 0, 0, 1, 2, 1], np.float32) / 4
_SMOOTHING = np.array([1, 2, 1], np.float32) / 4

_BLURRED = 0.112
_DARK = 0.62
_TEXT = 0.01


@column
def brightness(frames: Frames) -> list[float]:
    """Return each picture's mean luma, from 0 to 1."""
    return [cv2.mean(grey(image))[0] / 255 for image in frames.images]


@column
def highlights(frames: Frames) -> list[float]:
    """Return the luma that the brightest hundredth of each picture reaches, from 0 to 1. Specks do not count."""
    lumas = (halved(halved(_at_most_usual_size(grey(image)))) for image in frames.images)
    return [float(np.sort(luma, axis=None, kind="stable")[luma.size * 99 // 100]) / 255 for luma in lumas]


@column
def sharpness(frames: Frames) -> list[float]:
    """Return how sharp the sharpest parts of each picture are, in the direction in which they are least so."""
    values = []
    for image in frames.images:
        luma = _at_most_usual_size(grey(image))
        if cv2.meanStdDev(_MIDDLE.of(luma))[1].item() > _PLAIN:
            luma = _MIDDLE.of(luma)
        values.append(min(_sharpness_across(luma), _sharpness_across(cv2.transpose(luma))))
    return values


@column
def text_share(frames: Frames) -> list[float]:
    """Return the share of each picture that lines of overlaid text cover."""
    pictures = (resized(image, *working_size(image.shape[1], len(image), _LINES)) for image in frames.images)
    return [share_under_text(picture) for picture in pictures]


@column
def shake(frames: Frames) -> list[float | None]:
    """Return how far the camera strays from a smooth path around each frame, in pixels at 240 lines."""
    return [None if path is None else _deviation_from_parabola(path) for path in frames.camera_paths]


COLUMNS = (sharpness, brightness, highlights, text_share, shake)
COLUMN_NAMES = tuple(function.__name__ for function in COLUMNS)


def flags_of(values: Mapping[str, float], *, is_plain: bool) -> list[str]:
    """Return the flags of a frame with these values. A blank frame or a title `is_plain`, and has nothing to blur."""
    is_dark = values["highlights"] + 2 * values["brightness"] < _DARK
    # An encoder smooths away the detail of a dark picture, so its sharpness says little.
    is_blurred = values["sharpness"] < _BLURRED and not is_dark and not is_plain
    flags = {"blurred": is_blurred, "dark": is_dark, "text": values["text_share"] >= _TEXT}
    return [name for name, is_set in flags.items() if is_set]


def _at_most_usual_size(luma: np.ndarray) -> np.ndarray:
    """Shrink a larger picture to `_LINES`. A smaller one is left alone, since enlarging it would blur it."""
    height, width = luma.shape
    return resized(luma, *working_size(width, height, _LINES)) if min(height, width) > _LINES else luma


def _sharpness_across(luma: np.ndarray) -> float:
    """Return the ratio of fine to coarse change along the rows, in the tiles where it is highest.

    As a ratio, it does not depend on contrast. The picture's mean is added to each tile's coarse change, so that noise
    in a flat tile does not pass for detail.
    """
    fine = _tile_energies(luma, _CURVATURE)
    coarse = _tile_energies(luma, _SLOPE)
    ratios = fine / (coarse + coarse.mean() + _NOISE)
    return float(np.sqrt(np.sort(ratios, axis=None)[-_SHARPEST_TILES:].mean()))


def _tile_energies(luma: np.ndarray, row_filter: np.ndarray) -> np.ndarray:
    """Return the mean square of a filter's response in each tile. The tiles overlap by half."""
    step = min(_TILE // 2, *luma.shape)
    rows, columns = (side // step for side in luma.shape)
    response = cv2.sepFilter2D(luma, cv2.CV_32F, row_filter, _SMOOTHING)[: rows * step, : columns * step]
    return cv2.blur(resized(response * response, columns, rows), (2, 2))


def _deviation_from_parabola(path: np.ndarray) -> float:
    """Return the root mean square distance of a camera's path from the best steadily accelerating one."""
    powers = np.vander(path[:, 0], 3)
    positions = path[:, 1:3]
    errors = positions - powers @ np.linalg.lstsq(powers, positions)[0]
    return float(np.sqrt(np.square(errors).sum(axis=1).mean()))
