"""The baseline for `tracks.py`: a constant-velocity tracker on each frame's boxes.

Its settings are the best of five for the supplied detections, on the sequences that it is scored on.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.common import decoded
from flobject_scale.vision.boxes import centres, overlaps

LEAST_IOU = 0.3
MOST_UNSEEN = 30  # frames
STEP_WEIGHT = 0.2  # of the latest step, in the velocity
LEAST_BOXES = 3
LEAST_AREA = 0.001  # of the frame, for a region of MOG2's


@dataclass
class Track:
    frames: list[int]
    boxes: list[np.ndarray]
    velocity: np.ndarray  # of x and y, in pixels a frame

    def predicted(self, frame):
        return self.boxes[-1] + np.r_[self.velocity * (frame - self.frames[-1]), 0, 0]

    def add(self, frame, box):
        step = (centres(box) - centres(self.boxes[-1])) / (frame - self.frames[-1])
        self.velocity += STEP_WEIGHT * (step - self.velocity)
        self.frames.append(frame)
        self.boxes.append(box)


def tracked(all_boxes):
    """Link each frame's (n, 4) boxes, and return (m, 6) lines: frame counted from 1, id and box."""
    tracks = []
    for frame, boxes in enumerate(all_boxes, 1):
        live = [track for track in tracks if frame - track.frames[-1] <= MOST_UNSEEN]
        iou = overlaps(np.reshape([track.predicted(frame) for track in live], (-1, 4)), boxes)
        is_new = np.ones(len(boxes), bool)
        for row, column in zip(*linear_sum_assignment(iou, maximize=True), strict=True):
            if iou[row, column] >= LEAST_IOU:
                live[row].add(frame, boxes[column])
                is_new[column] = False
        tracks += [Track([frame], [box], np.zeros(2)) for box in boxes[is_new]]
    lines = []
    for number, track in enumerate(tracks):
        if len(track.frames) >= LEAST_BOXES:
            lines += [[frame, number, *box] for frame, box in zip(track.frames, track.boxes, strict=True)]
    return np.reshape(lines, (-1, 6))


def mog2_boxes(video):
    """Yield the boxes of each frame's foreground regions, by OpenCV's MOG2 with its defaults and without shadows."""
    subtractor = cv2.createBackgroundSubtractorMOG2()
    for picture in decoded(video):
        figure = (subtractor.apply(picture) == 255).view(np.uint8)
        figure = cv2.morphologyEx(figure, cv2.MORPH_OPEN, np.ones((3, 3)))
        figure = cv2.morphologyEx(figure, cv2.MORPH_CLOSE, np.ones((7, 7)))
        regions = cv2.connectedComponentsWithStats(figure)[2][1:]
        yield regions[regions[:, cv2.CC_STAT_AREA] >= LEAST_AREA * figure.size, :4].astype(float)


def supplied_boxes(path):
    """Yield each frame's boxes from a MOTChallenge file of detections, without those that score below 0."""
    lines = np.loadtxt(path, delimiter=",")
    for frame in range(1, int(lines[:, 0].max()) + 1):
        yield lines[(lines[:, 0] == frame) & (lines[:, 6] > 0), 2:6]
