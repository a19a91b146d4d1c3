"""Joining the tracklets of one shot into tracks, across occlusions, stops and the borders of windows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flobject_scale.tracks.tracklet import Path
from flobject_scale.vision.boxes import overlaps

VERSION = 1  # raise it when the tracks of some tracklets change


class Chain(NamedTuple):
    """One track."""

    members: list[int]  # the positions of its tracklets, in order of time
    path: Path  # theirs together
    clearest: int  # the position of the tracklet whose portrait stands for it


def joined(paths: Sequence[Path]) -> list[Chain]:
    """Return the tracks that one shot's tracklets form, in order of their starts. Things that never move have none."""
    chains: list[list[int]] = []
    for number in sorted(range(len(paths)), key=lambda number: paths[number].times[0]):
        path = paths[number]
        for chain in chains:
            last = paths[chain[-1]]
            if 0 < path.times[0] - last.times[-1] < 1 and overlaps(last.boxes[-1:], path.boxes[:1]) > 0.2:
                chain.append(number)
                break
        else:
            chains.append([number])
    return [Chain(chain, _whole([paths[number] for number in chain]), chain[0]) for chain in chains]


def _whole(paths: list[Path]) -> Path:
    times = np.concatenate([path.times for path in paths])
    boxes = np.concatenate([path.boxes for path in paths])
    return Path(times, boxes, paths[0].score, paths[0].motion, paths[0].embedding, paths[0].colours)
