"""Every frame of two videos, compared small: where their footage differs, and how many distinct frames each has."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.media.comparison.measures import Interval
from flobject_scale.vision.difference import Tolerance, cell_means, differing_cells

THUMBNAIL_LINES = 96  # of the part that both videos show
IN_THUMBNAILS = Tolerance(error=10, ratio=0.45, outlier=6)

_SLACK = 0.11  # seconds by which two frames of one moment may be apart
_OUT_OF_RANGE = 16  # grey levels
_UNPAIRED = 0.11  # seconds from the nearest pair, beyond which a lower rate does not explain a frame
_FOREIGN, _FOREIGN_IN_BOTH = 0.25, 0.01  # the share of a frame that is out of its neighbours' range
_FIXED = 0.8  # the share of the time for which an overlay differs
_IN_THE_MEAN = Tolerance(error=2.5, ratio=0.2, outlier=4.5)  # over time the coding's errors cancel
_BANDS = 0.25  # of the height, at the top and at the bottom, where subtitles and captions come and go
_FLEETING_PAIRS, _FLEETING_CELLS = 3, 4  # a difference that is both briefer and smaller is a fault of the coding
_MOVES = 4.0  # grey levels, in the cell that changes most
_REPEATS = 0.3  # of the steps around it
_AS_FAR = 0.6  # of the step to a neighbour
_BEYOND_NOISE = 2.5
_AROUND = 3  # frames


class Thumbnails(NamedTuple):
    times: np.ndarray  # on the clock of the first video
    pictures: np.ndarray  # (frames, height, width), of the part that both videos show
    end: float


class Differences(NamedTuple):
    unshared: list[Interval]  # where they show different footage
    marginal: list[Interval]  # where they differ only near the top or the bottom
    fixed: np.ndarray  # the cells that differ throughout
    overlaid: int | None  # which video has something laid over those
    missing: tuple[np.ndarray, np.ndarray]  # for each video, the times of the other's frames that it lacks


def differences_of(first: Thumbnails, second: Thumbnails) -> Differences:
    """Compare closely the frames that are of one moment. Any other must resemble its neighbours in time."""
    ours, theirs = _pairs(first, second)
    foreign = _foreign(first, ours, second, theirs)
    if not len(ours):
        return Differences(foreign, [], np.zeros((1, 1), bool), None, (np.zeros(0), np.zeros(0)))

    pictures = first.pictures[ours], second.pictures[theirs]
    cells = np.array([differing_cells(*pair, IN_THUMBNAILS) for pair in zip(*pictures, strict=True)])
    means = [own.mean(axis=0, dtype=np.float32) for own in pictures]
    faint = differing_cells(means[0], means[1], _IN_THE_MEAN) & _is_steady(pictures, means)
    fixed = faint | (cells.mean(axis=0) > _FIXED)
    cells &= ~widened(fixed)
    band = round(_BANDS * cells.shape[1])
    bounds = np.array([max(first.times[0], second.times[0]), *first.times[ours], min(first.end, second.end)])
    step = float(np.median(np.diff(first.times))) if len(first.times) > 1 else 0.0
    unshared = _lasting(cells[:, band : cells.shape[1] - band].sum(axis=(1, 2)), bounds, step)
    anywhere = _lasting(cells.sum(axis=(1, 2)), bounds, step)
    noise = float(np.median([cv2.norm(*pair) for pair in zip(*pictures, strict=True)]))
    missing = _only_in(second, theirs, first, noise), _only_in(first, ours, second, noise)
    return Differences(sorted(unshared + foreign), anywhere, fixed, _overlaid(pictures, means, fixed), missing)


def widened(cells: np.ndarray) -> np.ndarray:
    return cv2.dilate(cells.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0


def _pairs(first: Thumbnails, second: Thumbnails) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of frames that are each other's nearest, and of the nearest wherever those are rare."""
    if len(first.times) > len(second.times):
        theirs, ours = _pairs(second, first)
        order = np.argsort(ours, kind="stable")
        return ours[order], theirs[order]
    forward = _nearest(first, second)
    backward = _nearest(second, first)
    is_mutual = (forward >= 0) & (backward[forward] == np.arange(len(forward)))
    gaps = np.abs(first.times[:, None] - first.times[is_mutual]).min(axis=1, initial=np.inf)
    ours = np.flatnonzero(is_mutual | ((forward >= 0) & (gaps > _UNPAIRED)))
    return ours, forward[ours]


def _neighbours(own: Thumbnails, other: Thumbnails) -> list[range]:
    """Return for each frame the other's frames that are shown near its time, or none if the other has ended."""
    firsts = (np.searchsorted(other.times, own.times - _SLACK, "right") - 1).clip(0)
    stops = np.searchsorted(other.times, own.times + _SLACK, "right")
    is_inside = (own.times > other.times[0] - 0.02) & (own.times < other.end - 0.02)
    return [range(*bounds) if inside else range(0) for *bounds, inside in zip(firsts, stops, is_inside, strict=True)]


def _nearest(own: Thumbnails, other: Thumbnails) -> np.ndarray:
    """Return the number of each frame's most alike neighbour, or -1."""
    nearest = np.full(len(own.times), -1)
    for number, neighbours in enumerate(_neighbours(own, other)):
        distances = [cv2.norm(own.pictures[number], other.pictures[near], cv2.NORM_L2SQR) for near in neighbours]
        if distances:
            nearest[number] = neighbours[int(np.argmin(distances))]
    return nearest


def _only_in(own: Thumbnails, paired: np.ndarray, other: Thumbnails, noise: float) -> np.ndarray:
    """Return the times of the frames that the other has dropped. `noise` is the usual distance within a pair.

    Such a frame differs from both of its neighbours, and is about as far from any frame of the other.
    """
    neighbours = _neighbours(own, other)
    times = []
    for number in np.setdiff1d(np.arange(1, len(own.times) - 1), paired).tolist():
        picture = own.pictures[number]
        step = min(cv2.norm(picture, own.pictures[number + side]) for side in (-1, 1))
        distance = min((cv2.norm(picture, other.pictures[near]) for near in neighbours[number]), default=0)
        if distance > max(_AS_FAR * step, _BEYOND_NOISE * noise) and step > _BEYOND_NOISE * noise:
            times.append(own.times[number])
    return np.array(times)


def _foreign(first: Thumbnails, ours: np.ndarray, second: Thumbnails, theirs: np.ndarray) -> list[Interval]:
    """Return the times of unpaired frames that cannot lie between the other's, as those of a higher rate would."""
    shares = _out_of_range(first, second, ours), _out_of_range(second, first, theirs)
    found: list[Interval] = []
    for side, (own, other) in enumerate(((first, second), (second, first))):
        others = shares[1 - side][(np.searchsorted(other.times, own.times + 0.01) - 1).clip(0)]
        is_foreign = (shares[side] > _FOREIGN) | (np.minimum(shares[side], others) > _FOREIGN_IN_BOTH)
        ends = np.append(own.times[1:], own.end)
        found += zip(own.times[is_foreign].tolist(), ends[is_foreign].tolist(), strict=True)
    return found


def _out_of_range(own: Thumbnails, other: Thumbnails, paired: np.ndarray) -> np.ndarray:
    """Return the share of each unpaired frame's pixels that are unlike all of the other's nearby in time and place."""
    shares = np.zeros(len(own.times))
    neighbours = _neighbours(own, other)
    reach = np.ones((5, 5), np.uint8)
    middle = slice(round(_BANDS * own.pictures.shape[1]), round((1 - _BANDS) * own.pictures.shape[1]))
    for number in np.setdiff1d(np.arange(len(own.times)), paired):
        near = other.pictures[neighbours[number].start : neighbours[number].stop]
        if len(near):
            below = cv2.subtract(cv2.erode(near.min(axis=0), reach), own.pictures[number])
            above = cv2.subtract(own.pictures[number], cv2.dilate(near.max(axis=0), reach))
            shares[number] = np.mean(np.maximum(below, above)[middle] > _OUT_OF_RANGE)
    return shares


def _lasting(counts: np.ndarray, bounds: np.ndarray, step: float) -> list[Interval]:
    """Return the runs of pairs with differing cells, each from the pair before it to the pair after it.

    `bounds` has the pairs' times, between the start and the end of all.
    """
    edges = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False)).reshape(-1, 2)
    return [
        (float(min(bounds[first] + (step if first else 0), bounds[first + 1])), float(bounds[stop + 1]))
        for first, stop in edges
        if stop - first >= _FLEETING_PAIRS or counts[first:stop].max() >= _FLEETING_CELLS
    ]


def _is_steady(pictures: tuple[np.ndarray, np.ndarray], means: list[np.ndarray]) -> np.ndarray:
    """Tell in which cells the mean difference is also the usual one, and not the trace of a few frames."""
    errors = np.square(pictures[0][::2].astype(np.float32) - pictures[1][::2]).mean(axis=0)
    return cell_means(np.square(means[0] - means[1])) > 0.6 * cell_means(errors)


def _overlaid(pictures: tuple[np.ndarray, np.ndarray], means: list[np.ndarray], fixed: np.ndarray) -> int | None:
    """Return which video has edges that stand still in some cells, where the other's picture goes on changing."""
    if not fixed.any() or fixed.mean() > 0.3:
        return None
    edges = [cell_means(np.square(cv2.Laplacian(mean, cv2.CV_32F)))[fixed].mean() for mean in means]
    changes = [cell_means(own[::2].var(axis=0, dtype=np.float32))[fixed].mean() for own in pictures]
    side = int(np.argmax(edges))
    is_clear = edges[side] > 2 * edges[1 - side] and changes[1 - side] > max(1.15 * changes[side], _MOVES**2)
    return side if is_clear else None


def changes_outside(own: Thumbnails, other: Thumbnails) -> bool:
    """Tell whether a video has frames before or after the other's that do not merely repeat its first or last."""
    before = own.pictures[own.times < other.times[0] + 0.01]
    after = own.pictures[np.append(own.times[1:], own.end) > other.end - 0.01]
    return any(cell_means(np.ptp(run, axis=0).astype(np.float32)).max() > _MOVES for run in (before, after) if len(run))


def motion_and_repeats(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tell for each frame whether there is motion both just before and just after it, and whether it is a repeat."""
    steps = np.zeros(len(pictures) + 2 * _AROUND)
    for number in range(1, len(pictures)):
        change = cv2.absdiff(pictures[number], pictures[number - 1]).astype(np.float32)
        steps[_AROUND + number] = cell_means(change).max()
    greatest = sliding_window_view(steps, _AROUND).max(axis=1)
    around = np.minimum(greatest[: len(pictures)], greatest[_AROUND + 1 :])
    is_moving = around > _MOVES
    return is_moving, is_moving & (steps[_AROUND:-_AROUND] < _REPEATS * around)
