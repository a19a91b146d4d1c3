"""Many small pictures on one page, under headings."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from flobject_scale.progress import printable
from flobject_scale.vision.picture import scaled

_COLUMNS = 8
_CELL_WIDTH = 196
_PICTURE_HEIGHT = 128
_MARGIN = 4
_GROUND = 32  # a grey against which black pictures show
_HEADING_SIZE = 20
_CAPTION_SIZE = 12


class Section(NamedTuple):
    """Some RGB pictures that belong together, each with a caption."""

    heading: str
    pictures: Sequence[np.ndarray]
    captions: Sequence[str]


def contact_sheet(sections: Sequence[Section]) -> np.ndarray:
    """Lay the sections out one below the other, in one RGB picture."""
    width = _COLUMNS * _CELL_WIDTH
    strips = []
    for heading, pictures, captions in sections:
        strips.append(_line(heading, _HEADING_SIZE, width))
        cells = list(map(_cell, pictures, captions))
        for first in range(0, len(cells), _COLUMNS):
            strips.append(_widened(np.hstack(cells[first : first + _COLUMNS]), width))
    return np.vstack(strips)


def _cell(picture: np.ndarray, caption: str) -> np.ndarray:
    """Return a picture, reduced to fit a cell, above its caption."""
    height, width = picture.shape[:2]
    small = scaled(picture, min(_PICTURE_HEIGHT / height, (_CELL_WIDTH - 2 * _MARGIN) / width))
    margins = [(_PICTURE_HEIGHT - len(small), 0), (_MARGIN, 0), (0, 0)]
    placed = _widened(np.pad(small, margins, constant_values=_GROUND), _CELL_WIDTH)
    return np.vstack([placed, _line(caption, _CAPTION_SIZE, _CELL_WIDTH)])


def _line(text: str, size: int, width: int) -> np.ndarray:
    """Return a strip with one line of text, of which as much shows as fits."""
    strip = np.full((2 * size, width - _MARGIN, 3), _GROUND, np.uint8)
    cv2.putText(strip, printable(text), (_MARGIN, round(1.3 * size)), (255, 255, 255), cv2.FontFace("sans"), size)
    return _widened(strip, width)


def _widened(strip: np.ndarray, width: int) -> np.ndarray:
    return np.pad(strip, [(0, 0), (0, width - strip.shape[1]), (0, 0)], constant_values=_GROUND)
