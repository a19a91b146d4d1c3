"""A tracklet: one thing, followed through one window of a shot."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from flobject_scale.vision.tokens import unit

WINDOW_SECONDS = 10  # the most footage that is followed at once
RATE = 6.5  # frames a second; twice as many where things outrun that
MOST_LINES = 720  # on the short side of the pictures that are followed


@dataclass(frozen=True)
class Path:
    """Where a tracklet goes, and what it looks like. That is all that joining needs."""

    times: np.ndarray  # (n,) seconds, of the frames in which it was seen
    boxes: np.ndarray  # (n, 4) x, y, width and height, in the pixels of the footage
    width: int  # of the footage
    height: int
    score: float  # from 0 to 1: its objectness; for a whole track, how surely it is a thing
    motion: float  # from 0 to 1: the share of those frames in which it moved on its own
    embedding: np.ndarray  # (d,) of unit length, comparable with those of discovered objects
    colours: np.ndarray  # a histogram, which tells apart things of one kind

    @classmethod
    def of_all(cls, paths: Sequence["Path"]) -> Self:
        """Return paths that follow each other as one."""
        frames = [len(path.times) for path in paths]
        return cls(
            times=np.concatenate([path.times for path in paths]),
            boxes=np.concatenate([path.boxes for path in paths]),
            width=paths[0].width,
            height=paths[0].height,
            score=float(np.average([path.score for path in paths], weights=frames)),
            motion=float(np.average([path.motion for path in paths], weights=frames)),
            embedding=unit(np.average([path.embedding for path in paths], axis=0, weights=frames)),
            colours=np.average([path.colours for path in paths], axis=0, weights=frames).astype(np.float32),
        )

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
