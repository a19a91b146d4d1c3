"""A small convolutional network that finds overlaid text. `benchmarks/fit_text.py` fits it to text that it draws."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.vision.picture import halved

WEIGHTS_FILE = Path(__file__).with_name("text.npz")
STRIDES = (1, 2, 2, 1, 1)  # of the hidden layers
_BLOCK = 16  # pixels a side, for which the last layer has one output a quarter
_SURE = (-3, 4)  # log odds, beyond which one cell says no more about its line


def share_under_text(picture: np.ndarray) -> float:
    """Return the share of an RGB picture, of about 256 lines, that lines of overlaid text cover."""
    logits = _text_logits(picture)
    share = _share_in_lines(logits, length=15, least_mean=1)
    if logits.max() > 0 and min(picture.shape[:2]) >= 2 * _BLOCK:  # large letters show better at half size
        share = max(share, _share_in_lines(_text_logits(halved(picture)), length=11, least_mean=2))
    return share


def _share_in_lines(logits: np.ndarray, length: int, least_mean: float) -> float:
    """Return the share of cells that are likely text, and lie among `length` in a row that have such mean log odds.

    Subtitles and captions make long level lines. Logos, and signs in the scene, seldom do.
    """
    is_middle = cv2.blur(logits.clip(*_SURE), (length, 1), borderType=cv2.BORDER_CONSTANT) > least_mean
    in_line = cv2.dilate(is_middle.view(np.uint8), np.ones((1, length), np.uint8)).view(bool)
    return float(np.mean(in_line & (logits > 0)))


def _text_logits(picture: np.ndarray) -> np.ndarray:
    """Return the log odds that each 8 x 8 cell of an RGB picture lies in a line of text, (rows, columns)."""
    weights = _weights()
    hidden = network_input(picture).astype(np.float32)
    for number, stride in enumerate(STRIDES):
        hidden = _convolved(hidden, weights[f"{number}"], stride)
        hidden += weights[f"{number}.bias"]
        np.maximum(hidden, 0, out=hidden)
    rows, columns, _ = hidden.shape
    quarters = (hidden @ weights["out"] + weights["out.bias"]).reshape(rows, columns, 2, 2)
    return quarters.swapaxes(1, 2).reshape(2 * rows, 2 * columns)


def network_input(picture: np.ndarray) -> np.ndarray:
    """Return (height // 4, width // 4, 20) uint8: each square's 16 values of luma, and 4 of the red chroma.

    Chroma shows the coloured letters that are just as bright as their background. A rim of a few pixels is left out.
    """
    top, left = (side % _BLOCK // 2 for side in picture.shape[:2])
    height, width = (side // _BLOCK * _BLOCK for side in picture.shape[:2])
    picture = picture[top : top + height, left : left + width]
    luma = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
    chroma = cv2.extractChannel(cv2.cvtColor(halved(picture), cv2.COLOR_RGB2YCrCb), 1)
    # Each line of a square is moved as one 32-bit word, which is several times faster than by bytes.
    chroma_lines = cv2.merge([chroma[0::2].view(np.uint16), chroma[1::2].view(np.uint16)]).view(np.int32)[..., 0]
    luma_lines = [luma[line::4].view(np.int32) for line in range(4)]
    return np.stack([*luma_lines, chroma_lines], axis=2).view(np.uint8)


def _convolved(planes: np.ndarray, filters: np.ndarray, stride: int) -> np.ndarray:
    """Apply (side, side, inputs, outputs) filters to (rows, columns, inputs) planes, whose border is repeated."""
    side = len(filters)
    before = (side - 1) // 2
    after = side // 2
    padded = cv2.copyMakeBorder(planes, before, after, before, after, cv2.BORDER_REPLICATE)
    windows = sliding_window_view(padded, filters.shape[:3])[::stride, ::stride, 0]
    return np.tensordot(windows, filters, axes=3)


@cache
def _weights() -> Mapping[str, np.ndarray]:
    """Load the network's arrays, by names such as "0" and "0.bias"."""
    with np.load(WEIGHTS_FILE) as arrays:
        return dict(arrays)
