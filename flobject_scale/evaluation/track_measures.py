"""The usual measures of tracking, on plain arrays: MOTChallenge's for boxes, and DAVIS's for masks.

IDF1 is from Ristani et al. (2016), MOTA from Bernardin and Stiefelhagen (2008), HOTA from Luiten et al. (2021), and J
and F from Perazzi et al. (2016).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from flobject_scale.vision.boxes import overlaps

_LEAST_IOU = 0.5
_HOTA_THRESHOLDS = np.arange(1, 20) / 20
DISTRACTORS = (2, 7, 8, 12)  # MOT16's classes: a person on a vehicle, a static person, a distractor, a reflection
_KEEP_MATCH = 1000  # more than any sum of IoUs in a frame
_BOUNDARY_TOLERANCE = 0.008  # of the picture's diagonal


class _Frame(NamedTuple):
    """The boxes of one frame that count. Their tracks are numbered from 0."""

    true_tracks: np.ndarray  # (n,)
    found_tracks: np.ndarray  # (m,)
    iou: np.ndarray  # (n, m)

    @property
    def pairs(self) -> tuple[np.ndarray, ...]:
        """The index of this frame's (n, m) pairs in an array of all true and all found tracks."""
        return np.ix_(self.true_tracks, self.found_tracks)


def identity_scores(truth: np.ndarray, found: np.ndarray) -> dict[str, float]:
    """Return the IDF1, HOTA, MOTA, identity switches, precision and recall of one video's tracks.

    `found` is (m, 6): frame, id, x, y, width and height. `truth` is (n, 8), with a flag and a class after those. A true
    box with a flag of 0 does not count. If it is of one of MOT16's distractor classes, nor does a box found on it.
    """
    true_ids, true_tracks = np.unique(truth[:, 1], return_inverse=True)
    found_ids, found_tracks = np.unique(found[:, 1], return_inverse=True)
    numbers = np.union1d(truth[:, 0], found[:, 0])
    frames = []
    true_lengths = np.zeros(len(true_ids))
    found_lengths = np.zeros(len(found_ids))
    for true_rows, found_rows in zip(_rows_by_frame(truth, numbers), _rows_by_frame(found, numbers), strict=True):
        iou = overlaps(truth[true_rows, 2:6], found[found_rows, 2:6])
        is_true_kept, is_found_kept = _counted(truth[true_rows], iou)
        frame = _Frame(
            true_tracks[true_rows[is_true_kept]],
            found_tracks[found_rows[is_found_kept]],
            iou[np.ix_(is_true_kept, is_found_kept)],
        )
        true_lengths[frame.true_tracks] += 1
        found_lengths[frame.found_tracks] += 1
        if frame.iou.size:
            frames.append(frame)

    true_boxes = max(float(true_lengths.sum()), 1)
    found_boxes = float(found_lengths.sum())
    matches, switches = _clear_counts(frames, len(true_ids))
    return {
        "IDF1": 2 * _identity_matches(frames, (len(true_ids), len(found_ids))) / (true_boxes + found_boxes),
        "HOTA": _hota(frames, true_lengths, found_lengths),
        "MOTA": (matches - (found_boxes - matches) - switches) / true_boxes,
        "switches": switches,
        "precision": matches / max(found_boxes, 1),
        "recall": matches / true_boxes,
    }


def _rows_by_frame(lines: np.ndarray, numbers: np.ndarray) -> list[np.ndarray]:
    """Return the positions of the lines of each frame. `numbers` are sorted, and include every line's frame."""
    order = np.argsort(lines[:, 0], kind="stable")
    return np.split(order, np.searchsorted(lines[order, 0], numbers, side="right"))[:-1]


def _counted(truth: np.ndarray, iou: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Tell which of a frame's n true and m found boxes count, as (n,) and (m,)."""
    is_true_kept = truth[:, 6] != 0
    is_distractor = ~is_true_kept & np.isin(truth[:, 7], DISTRACTORS)
    rows, columns = _matched(iou, iou)
    is_found_kept = np.ones(iou.shape[1], bool)
    is_found_kept[columns[is_distractor[rows]]] = False
    return is_true_kept, is_found_kept


def _matched(gain: np.ndarray, iou: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of the one-to-one pairs with the most total gain, among those that overlap enough."""
    is_close = iou >= _LEAST_IOU
    rows, columns = linear_sum_assignment(gain * is_close, maximize=True)
    is_match = is_close[rows, columns]
    return rows[is_match], columns[is_match]


def _clear_counts(frames: Sequence[_Frame], true_count: int) -> tuple[int, int]:
    """Count the matched boxes and the identity switches. A match of the frame before is kept while it overlaps."""
    latest = np.full(true_count, -1)  # the found track that each true one was last matched to
    previous = np.full(true_count, -1)  # the same, but only in the frame before
    matches = 0
    switches = 0
    for frame in frames:
        continues = previous[frame.true_tracks, None] == frame.found_tracks
        rows, columns = _matched(_KEEP_MATCH * continues + frame.iou, frame.iou)
        true_tracks = frame.true_tracks[rows]
        found_tracks = frame.found_tracks[columns]
        matches += len(rows)
        switches += int(np.count_nonzero((latest[true_tracks] >= 0) & (latest[true_tracks] != found_tracks)))
        latest[true_tracks] = found_tracks
        previous[:] = -1
        previous[true_tracks] = found_tracks
    return matches, switches


def _identity_matches(frames: Sequence[_Frame], shape: tuple[int, int]) -> int:
    """Count the boxes that match when each true track is given one found track for the whole video."""
    shared = np.zeros(shape, np.int32)
    for frame in frames:
        shared[frame.pairs] += frame.iou >= _LEAST_IOU
    return int(shared[linear_sum_assignment(shared, maximize=True)].sum())


def _hota(frames: Sequence[_Frame], true_lengths: np.ndarray, found_lengths: np.ndarray) -> float:
    """Return the geometric mean of detection and association accuracy, averaged over thresholds of IoU.

    The lengths are each track's number of boxes.
    """
    if not frames:
        return 0.0
    lengths = np.add.outer(true_lengths, found_lengths)
    shared = np.zeros(lengths.shape)
    for frame in frames:
        rivals = frame.iou.sum(axis=0) + frame.iou.sum(axis=1, keepdims=True) - frame.iou
        shared[frame.pairs] += frame.iou / np.maximum(rivals, 1e-12)
    alignment = shared / np.maximum(lengths - shared, 1)

    pairs = []  # of each match, the flat index of its two tracks
    ious = []
    for frame in frames:
        rows, columns = linear_sum_assignment(alignment[frame.pairs] * frame.iou, maximize=True)
        pairs.append(np.ravel_multi_index((frame.true_tracks[rows], frame.found_tracks[columns]), lengths.shape))
        ious.append(frame.iou[rows, columns])
    all_pairs = np.concatenate(pairs)
    all_ious = np.concatenate(ious)

    boxes = true_lengths.sum() + found_lengths.sum()
    scores = []
    for threshold in _HOTA_THRESHOLDS:
        matched_pairs, counts = np.unique(all_pairs[all_ious >= threshold], return_counts=True)
        association = counts / (lengths.flat[matched_pairs] - counts)
        scores.append(math.sqrt(counts @ association / (boxes - counts.sum())))
    return float(np.mean(scores))


def mask_iou(truth: np.ndarray, found: np.ndarray) -> float:
    """Return DAVIS's J: the intersection over union of two boolean masks. It is 1 if both are empty."""
    union = np.count_nonzero(truth | found)
    return float(np.count_nonzero(truth & found) / union) if union else 1.0


def boundary_f(truth: np.ndarray, found: np.ndarray) -> float:
    """Return DAVIS's F: the F-measure of two boolean masks' boundaries, within 0.8% of the picture's diagonal."""
    true_boundary = _boundary(truth)
    found_boundary = _boundary(found)
    if not (true_boundary.any() and found_boundary.any()):
        return float(true_boundary.any() == found_boundary.any())
    tolerance = math.ceil(_BOUNDARY_TOLERANCE * math.hypot(*truth.shape))
    x, y, width, height = cv2.boundingRect((true_boundary | found_boundary).view(np.uint8))
    window = np.s_[y : y + height, x : x + width]
    precision = _share_near(found_boundary[window], true_boundary[window], tolerance)
    recall = _share_near(true_boundary[window], found_boundary[window], tolerance)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _boundary(mask: np.ndarray) -> np.ndarray:
    """Mark the pixels that differ from their neighbour to the right, below, or both."""
    padded = np.pad(mask, (0, 1), "edge")
    return (mask ^ padded[:-1, 1:]) | (mask ^ padded[1:, :-1]) | (mask ^ padded[1:, 1:])


def _share_near(boundary: np.ndarray, other: np.ndarray, tolerance: int) -> float:
    """Return the share of a boundary's pixels that are within so many pixels of another boundary."""
    distances = cv2.distanceTransform((~other).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    return float(np.mean(distances[boundary] <= tolerance))
