"""Every frame of two videos, compared small: where their footage differs, and how many distinct frames each has."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from flobject_scale.media.comparison.measures import Interval
from flobject_scale.vision.difference import Tolerance, cell_means, differing_cells

THUMBNAIL_LINES = 96  # of the part that both videos show
IN_THUMBNAILS = Tolerance(error=10, ratio=0.45, outlier=6)

_SLACK_SECONDS = 0.11  # by which two frames of one moment may be apart
_ROUNDING_SECONDS = 0.01  # by which rounding may move a frame's time
_OUT_OF_RANGE = 16  # grey levels
_UNPAIRED_SECONDS = 0.11  # from the nearest pair, beyond which a lower rate does not explain a frame
# A frame is of other footage if this share of it is out of range, or a smaller share in both videos at once.
_FOREIGN_SHARE = 0.25
_FOREIGN_SHARE_IN_BOTH = 0.01
_OVERLAY_TIME_SHARE = 0.8  # the share of the time for which an overlay differs
_IN_THE_MEAN = Tolerance(error=2.5, ratio=0.2, outlier=4.5)  # over time the coding's errors cancel
_SUBTITLE_BAND = 0.25  # of the height, at the top and at the bottom, where subtitles and captions come and go
# A difference that is both briefer and smaller than this is a fault of the coding.
_FLEETING_PAIRS = 3
_FLEETING_CELLS = 4
_STEADY_SHARE = 0.6  # the share of a cell's squared difference that its mean over time explains
_LARGEST_OVERLAY = 0.3  # of the cells
_OVERLAY_EDGE_RATIO = 2  # by which an overlay's edges exceed those of the other video there
_UNCOVERED_VARIANCE_RATIO = 1.15  # by which the other video then changes more over time
_LEAST_MOTION = 4.0  # grey levels, in the cell that changes most
_REPEATS = 0.3  # a repeated frame changes by less than this share of what the frames around it do
_NEARLY_REPEATS = 0.6  # coarse coding can raise a repeated frame's change to this share
_AS_FAR = 0.6  # of the step to a neighbour
_BEYOND_NOISE = 2.5  # times the usual distance between the frames of a pair
_FRAMES_AROUND = 3  # frames on each side in which motion is looked for


class Thumbnails(NamedTuple):
    """One video's frames over a span, small and grey."""

    times: np.ndarray  # on the clock of the first video
    pictures: np.ndarray  # (frames, height, width), of the part that both videos show
    end: float  # of the last frame


class Differences(NamedTuple):
    """Where and when two videos' thumbnails differ."""

    unshared: list[Interval]  # where they show different footage
    marginal: list[Interval]  # where they differ at all, if only near the top or the bottom
    fixed: np.ndarray  # the cells that differ throughout
    overlaid: int | None  # which video has something laid over those
    missing: tuple[np.ndarray, np.ndarray]  # for each video, the times of the other's frames that it lacks


def differences_of(first: Thumbnails, second: Thumbnails) -> Differences:
    """Find where and when two videos differ.

    Frames of the same moment are paired, and compared cell by cell. A frame with no partner, as at a higher frame
    rate, need only resemble the other video's frames around its time.
    """
    in_first, in_second = _paired_frames(first, second)
    foreign = _foreign_intervals(first, in_first, second, in_second)
    if not len(in_first):
        return Differences(foreign, [], np.zeros((1, 1), bool), None, (np.zeros(0), np.zeros(0)))

    pictures = first.pictures[in_first], second.pictures[in_second]
    # A mask of (pairs, rows, columns), on a grid of cells.
    is_differing = np.array([differing_cells(*pair, IN_THUMBNAILS) for pair in zip(*pictures, strict=True)])
    means = [frames.mean(axis=0, dtype=np.float32) for frames in pictures]
    # A logo differs in most pairs or, if it is faint, in the means over time. Its cells are then set aside.
    faint = differing_cells(means[0], means[1], _IN_THE_MEAN) & _is_steady(pictures, means)
    fixed = faint | (is_differing.mean(axis=0) > _OVERLAY_TIME_SHARE)
    is_differing &= ~widened(fixed)

    # Only a difference away from the subtitles, at the top and the bottom, means other footage.
    band = round(_SUBTITLE_BAND * is_differing.shape[1])
    middle_cells = is_differing[:, band : is_differing.shape[1] - band]
    bounds = np.array([max(first.times[0], second.times[0]), *first.times[in_first], min(first.end, second.end)])
    frame_seconds = float(np.median(np.diff(first.times))) if len(first.times) > 1 else 0.0
    unshared = _differing_intervals(middle_cells.sum(axis=(1, 2)), bounds, frame_seconds)
    anywhere = _differing_intervals(is_differing.sum(axis=(1, 2)), bounds, frame_seconds)

    noise = float(np.median([cv2.norm(*pair) for pair in zip(*pictures, strict=True)]))
    missing = _dropped_times(second, in_second, first, noise), _dropped_times(first, in_first, second, noise)
    return Differences(sorted(unshared + foreign), anywhere, fixed, _overlaid(pictures, means, fixed), missing)


def widened(cells: np.ndarray) -> np.ndarray:
    """Dilate a mask by one cell on every side."""
    return cv2.dilate(cells.astype(np.uint8), np.ones((3, 3), np.uint8)) > 0


def shown_at(frame_times: Sequence[float] | np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the number of the frame that is on show at each of `times`. Before the first frame, that is 0."""
    return (np.searchsorted(frame_times, times + _ROUNDING_SECONDS) - 1).clip(0)


def _paired_frames(first: Thumbnails, second: Thumbnails) -> tuple[np.ndarray, np.ndarray]:
    """Pair the frames that show one moment in two videos. Return their numbers in the first, and in the second.

    Two frames are paired if each is the other's best match. A frame that is not near in time to any such pair is paired
    with its own best match anyway.
    """
    if len(first.times) > len(second.times):  # match from the video with fewer frames
        in_second, in_first = _paired_frames(second, first)
        order = np.argsort(in_first, kind="stable")
        return in_first[order], in_second[order]
    forward = _best_matches(first, second)
    backward = _best_matches(second, first)
    has_match = forward >= 0
    is_mutual = has_match & (backward[forward] == np.arange(len(forward)))
    seconds_to_mutual = np.abs(first.times[:, None] - first.times[is_mutual]).min(axis=1, initial=np.inf)
    in_first = np.flatnonzero(is_mutual | (has_match & (seconds_to_mutual > _UNPAIRED_SECONDS)))
    return in_first, forward[in_first]


def _neighbours(video: Thumbnails, other: Thumbnails) -> list[range]:
    """Return, for each of a video's frames, the numbers of the other's frames that are shown near its time.

    There are none before the other's start or after its end.
    """
    firsts = (np.searchsorted(other.times, video.times - _SLACK_SECONDS, "right") - 1).clip(0)
    stops = np.searchsorted(other.times, video.times + _SLACK_SECONDS, "right")
    tolerance = 2 * _ROUNDING_SECONDS  # both videos' times may be rounded
    are_inside = (video.times > other.times[0] - tolerance) & (video.times < other.end - tolerance)
    return [
        range(first, stop) if is_inside else range(0)
        for first, stop, is_inside in zip(firsts, stops, are_inside, strict=True)
    ]


def _best_matches(video: Thumbnails, other: Thumbnails) -> np.ndarray:
    """Return, for each of a video's frames, the number of the other's most alike frame near its time, or -1."""
    matches = np.full(len(video.times), -1)
    for number, neighbours in enumerate(_neighbours(video, other)):
        distances = [cv2.norm(video.pictures[number], other.pictures[near], cv2.NORM_L2SQR) for near in neighbours]
        if distances:
            matches[number] = neighbours[int(np.argmin(distances))]
    return matches


def _dropped_times(video: Thumbnails, paired: np.ndarray, other: Thumbnails, noise: float) -> np.ndarray:
    """Return the times of a video's frames that the other video has dropped.

    Such a frame has no counterpart, so its number is not in `paired`. It differs clearly from the frames before and
    after it, and nearly as much from all of the other's frames near its time. `noise` is the usual L2 distance between
    two paired frames.
    """
    neighbours = _neighbours(video, other)
    times = []
    for number in np.setdiff1d(np.arange(1, len(video.times) - 1), paired).tolist():
        picture = video.pictures[number]
        to_own_neighbour = min(cv2.norm(picture, video.pictures[number + side]) for side in (-1, 1))
        to_other_video = min((cv2.norm(picture, other.pictures[near]) for near in neighbours[number]), default=0)
        if (
            to_other_video > max(_AS_FAR * to_own_neighbour, _BEYOND_NOISE * noise)
            and to_own_neighbour > _BEYOND_NOISE * noise
        ):
            times.append(video.times[number])
    return np.array(times)


def _foreign_intervals(
    first: Thumbnails, in_first: np.ndarray, second: Thumbnails, in_second: np.ndarray
) -> list[Interval]:
    """Return the start and end of each unpaired frame, of either video, that shows footage which the other lacks.

    The extra frames of a higher rate do not count, since they look like the other's frames around them.
    `in_first` and `in_second` are the numbers of the paired frames.
    """
    shares = _shares_out_of_range(first, second, in_first), _shares_out_of_range(second, first, in_second)
    intervals: list[Interval] = []
    for side, (video, other) in enumerate(((first, second), (second, first))):
        shares_in_other = shares[1 - side][shown_at(other.times, video.times)]
        # A frame is foreign if much of it is unlike the other video, or a little is in both videos at once.
        shares_in_both = np.minimum(shares[side], shares_in_other)
        is_foreign = (shares[side] > _FOREIGN_SHARE) | (shares_in_both > _FOREIGN_SHARE_IN_BOTH)
        ends = np.append(video.times[1:], video.end)
        intervals += zip(video.times[is_foreign].tolist(), ends[is_foreign].tolist(), strict=True)
    return intervals


def _shares_out_of_range(video: Thumbnails, other: Thumbnails, paired: np.ndarray) -> np.ndarray:
    """Return, for each frame, the share of its pixels that are darker or brighter than anything nearby in `other`.

    Nearby means within two pixels, in the other video's frames around that time. The frames whose numbers are in
    `paired` get 0, and the bands where subtitles appear are ignored.
    """
    shares = np.zeros(len(video.times))
    neighbours = _neighbours(video, other)
    reach = np.ones((5, 5), np.uint8)
    height = video.pictures.shape[1]
    middle = slice(round(_SUBTITLE_BAND * height), round((1 - _SUBTITLE_BAND) * height))
    for number in np.setdiff1d(np.arange(len(video.times)), paired):
        near = other.pictures[neighbours[number].start : neighbours[number].stop]
        if len(near):
            below = cv2.subtract(cv2.erode(near.min(axis=0), reach), video.pictures[number])
            above = cv2.subtract(video.pictures[number], cv2.dilate(near.max(axis=0), reach))
            shares[number] = np.mean(np.maximum(below, above)[middle] > _OUT_OF_RANGE)
    return shares


def _differing_intervals(counts: np.ndarray, bounds: np.ndarray, frame_seconds: float) -> list[Interval]:
    """Return the times of each run of frame pairs that differ, unless it is both brief and small.

    `counts` has each pair's number of differing cells. `bounds` has the start of the span, each pair's time, and the
    end. An interval reaches from the end of the last equal pair to the start of the next.
    """
    # Each row is the first pair of a run that differs, and the pair after its last. Pair `n` is at `bounds[n + 1]`.
    runs = np.flatnonzero(np.diff(counts > 0, prepend=False, append=False)).reshape(-1, 2)
    intervals = []
    for first, stop in runs:
        if stop - first >= _FLEETING_PAIRS or counts[first:stop].max() >= _FLEETING_CELLS:
            equal_until = bounds[first] + frame_seconds if first else bounds[0]
            intervals.append((float(min(equal_until, bounds[first + 1])), float(bounds[stop + 1])))
    return intervals


def _is_steady(pictures: tuple[np.ndarray, np.ndarray], means: list[np.ndarray]) -> np.ndarray:
    """Return a mask of the cells whose difference stays the same over time, and does not come from a few frames.

    `pictures` are each video's paired frames, as (frames, height, width), and `means` their means over time.
    """
    # Every second frame is enough. In a steady cell, the means' squared difference is most of the frames' own.
    errors = np.square(pictures[0][::2].astype(np.float32) - pictures[1][::2]).mean(axis=0)
    return cell_means(np.square(means[0] - means[1])) > _STEADY_SHARE * cell_means(errors)


def _overlaid(pictures: tuple[np.ndarray, np.ndarray], means: list[np.ndarray], fixed: np.ndarray) -> int | None:
    """Return which video, 0 or 1, has a logo or the like in the `fixed` cells, or None if that is not clear.

    It is the one whose mean over time has sharp edges there, while the other's picture goes on changing. `pictures` are
    each video's (frames, height, width) thumbnails, and `means` their means over time.
    """
    if not fixed.any() or fixed.mean() > _LARGEST_OVERLAY:
        return None
    edges = [cell_means(np.square(cv2.Laplacian(mean, cv2.CV_32F)))[fixed].mean() for mean in means]
    variances = [cell_means(frames[::2].var(axis=0, dtype=np.float32))[fixed].mean() for frames in pictures]
    side = int(np.argmax(edges))
    is_far_sharper = edges[side] > _OVERLAY_EDGE_RATIO * edges[1 - side]
    other_changes_more = variances[1 - side] > max(_UNCOVERED_VARIANCE_RATIO * variances[side], _LEAST_MOTION**2)
    return side if is_far_sharper and other_changes_more else None


def changes_outside(video: Thumbnails, other: Thumbnails) -> bool:
    """Tell whether a video's picture changes before the other starts or after it ends, and is not just held."""
    before = video.pictures[video.times < other.times[0] + _ROUNDING_SECONDS]
    after = video.pictures[np.append(video.times[1:], video.end) > other.end - _ROUNDING_SECONDS]
    return any(
        cell_means(np.ptp(run, axis=0).astype(np.float32)).max() > _LEAST_MOTION for run in (before, after) if len(run)
    )


def motion_and_repeats(pictures: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return three masks over (frames, height, width) pictures: amid motion, repeats, and near repeats.

    A frame is amid motion if something moves both in the few frames before it and in the few after. Such a frame is a
    repeat if it changes far less than those do, and a near repeat by a looser limit.
    """
    steps = np.zeros(len(pictures) + 2 * _FRAMES_AROUND)  # each frame's largest change in a cell, padded with zeros
    for number in range(1, len(pictures)):
        change = cv2.absdiff(pictures[number], pictures[number - 1]).astype(np.float32)
        steps[_FRAMES_AROUND + number] = cell_means(change).max()
    greatest = sliding_window_view(steps, _FRAMES_AROUND).max(axis=1)
    motion_before = greatest[: len(pictures)]
    motion_after = greatest[_FRAMES_AROUND + 1 :]
    motion_around = np.minimum(motion_before, motion_after)
    is_moving = motion_around > _LEAST_MOTION
    change = steps[_FRAMES_AROUND:-_FRAMES_AROUND]
    is_repeat = is_moving & (change < _REPEATS * motion_around)
    is_near_repeat = is_moving & (change < _NEARLY_REPEATS * motion_around)
    return is_moving, is_repeat, is_near_repeat
