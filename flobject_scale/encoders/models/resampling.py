"""The filters by which models resize pictures: as library calls for a CPU, and as matrices for a GPU."""

from collections.abc import Callable
from typing import Literal

import cv2
import numpy as np

from flobject_scale.vision.picture import resized

Filter = Literal["area", "cubic", "antialiased cubic"]  # OpenCV's two, and Pillow's bicubic
FilterChoice = Callable[[np.ndarray], Filter]  # for a picture, by its size

_OPENCV = {"area": cv2.INTER_AREA, "cubic": cv2.INTER_CUBIC}


def resampled(picture: np.ndarray, width: int, height: int, kind: Filter) -> np.ndarray:
    """Resize a (height, width, 3) uint8 picture."""
    if kind == "antialiased cubic":
        from flobject_scale.media.images import resized_by_pillow

        return resized_by_pillow(picture, width, height)
    return resized(picture, width, height, _OPENCV[kind])


def resampling_matrix(old: int, new: int, kind: Filter) -> np.ndarray:
    """Return the (new, old) float32 matrix that resamples one axis. The cubic ones are also torch's."""
    if kind != "antialiased cubic":
        return cv2.resize(np.eye(old, dtype=np.float32), (old, new), interpolation=_OPENCV[kind])
    # Keys' cubic kernel with a = -0.5, widened when shrinking. x is each old sample's distance from each new one.
    x = np.abs(np.arange(old) + 0.5 - (np.arange(new)[:, None] + 0.5) * old / new) / max(old / new, 1)
    taps = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, ((2.5 - 0.5 * x) * x - 4) * x + 2, 0))
    return (taps / taps.sum(axis=1, keepdims=True)).astype(np.float32)
