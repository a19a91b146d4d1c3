"""The built-in columns. They are written as a user's are, and the table of shots keeps their values."""

from collections.abc import Mapping

import cv2

from flobject_scale.stages.columns import Frames, column
from flobject_scale.vision.picture import grey

_BLURRED = 2.0
_DARK = 0.1


@column
def sharpness(frames: Frames) -> list[float]:
    """Return the standard deviation of each picture's Laplacian."""
    return [float(cv2.Laplacian(grey(image), cv2.CV_32F).std()) for image in frames.images]


@column
def brightness(frames: Frames) -> list[float]:
    """Return each picture's mean luma, from 0 to 1."""
    return [float(grey(image).mean()) / 255 for image in frames.images]


COLUMNS = (sharpness, brightness)
COLUMN_NAMES = tuple(function.__name__ for function in COLUMNS)


def flags_of(values: Mapping[str, float]) -> list[str]:
    """Return the flags of a frame that has these values in the columns."""
    flags = {"blurred": values["sharpness"] < _BLURRED, "dark": values["brightness"] < _DARK}
    return [name for name, is_set in flags.items() if is_set]
