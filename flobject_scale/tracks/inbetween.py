"""A track's boxes and masks at the frames between those in which it was seen."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from pycocotools import mask as rle


class Outline(NamedTuple):
    """Where one track was seen."""

    times: np.ndarray  # (n,) seconds
    boxes: np.ndarray  # (n, 4) in the pixels of the footage that was followed
    masks: Sequence[str]  # COCO's run-length codes, of that footage's size


def boxes_at(times: np.ndarray, boxes: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Return a track's (m, 4) boxes at m wanted times, from its (n, 4) boxes at n times."""
    return np.column_stack([np.interp(wanted, times, side) for side in boxes.T])


def masks_through(
    outlines: Sequence[Outline], frames: Iterable[tuple[float, np.ndarray]]
) -> Iterator[dict[int, np.ndarray]]:
    """Yield the masks of each frame, by their tracks' positions among the `outlines`. No two of them overlap.

    `frames` are all the times and RGB pictures of a video or of a span, in order, at the size of the footage that was
    followed. It reads up to a second of them ahead of what it yields.
    """
    for time, picture in frames:
        is_taken = np.zeros(picture.shape[:2], bool)
        masks = {}
        for number, outline in enumerate(outlines):
            if outline.times[0] <= time <= outline.times[-1]:
                code = outline.masks[np.abs(outline.times - time).argmin()]
                masks[number] = rle.decode({"size": picture.shape[:2], "counts": code}).view(bool) & ~is_taken
                is_taken |= masks[number]
        yield masks
