"""A tracklet: one thing, followed through one window of a shot."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

WINDOW_SECONDS = 10  # the most footage that is followed at once
RATE = 6.5  # frames a second
MOST_LINES = 720  # on the short side of the pictures that are followed


@dataclass(frozen=True)
class Path:
    """Where a tracklet goes, and what it looks like. That is all that joining needs."""

    times: np.ndarray  # (n,) seconds, of the frames in which it was seen
    boxes: np.ndarray  # (n, 4) x, y, width and height, in the pixels of the footage
    width: int  # of the footage
    height: int
    score: float  # from 0 to 1: how surely it is one whole object
    motion: float  # from 0 to 1: the share of those frames in which it moved on its own
    embedding: np.ndarray  # (d,) of unit length, comparable with those of discovered objects
    colours: np.ndarray  # a histogram, which tells apart things of one kind

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        """Read the columns of the tracklets table that have the fields' names."""
        return cls(
            times=np.array(row["times"]),
            boxes=np.array(row["boxes"], np.float32).reshape(-1, 4),
            width=row["width"],
            height=row["height"],
            score=row["score"],
            motion=row["motion"],
            embedding=np.array(row["embedding"], np.float32),
            colours=np.array(row["colours"], np.float32),
        )


@dataclass(frozen=True)
class Portrait:
    """A tracklet's clearest view."""

    time: float
    picture: np.ndarray  # RGB: its box, with a margin
    mask: np.ndarray  # bool, of that picture's size


@dataclass(frozen=True)
class Tracklet:
    path: Path
    masks: list[str]  # for each of the path's times, COCO's run-length code of a mask of the footage's size
    portrait: Portrait
