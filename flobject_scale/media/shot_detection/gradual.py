"""Dissolves, fades and wipes, found after the event in thumbnails at an even pace.

A network gives each step two probabilities: that it is in a transition, and that it is in the middle half of one.
The second tells apart transitions that follow each other with hardly a pause.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from flobject_scale.media.shot_detection.gradual_features import features_of
from flobject_scale.media.shot_detection.mismatch import mismatch
from flobject_scale.media.shot_detection.networks import chance_of
from flobject_scale.media.shot_detection.thumbnails import Thumbnail, inside_bars

RATE = 15  # steps a second

# A transition is a run of steps that are possibly inside one, of which one is surely in the middle.
_POSSIBLY_INSIDE = 0.2
_SURELY_MIDDLE = 0.7
# So is a run with a few steps that are certainly inside. A fade at a film's end, for one, has no clear middle.
_CERTAINLY_INSIDE = 0.98
_LEAST_CERTAIN_STEPS = 3
_LONGEST_LAPSE = 2  # steps that are not possible, within one run
_MIDDLE = 0.5  # two middles in one run are two transitions,
_BETWEEN_MIDDLES = 0.1  # if the probability sinks this low between them
_SECONDS_BEYOND = 0.2  # seconds on each side of a transition at which the two scenes are compared
_LEAST_LOST = 0.2  # the share of their texture that must differ
_PLAIN = 3  # the contrast of a picture in the middle of a fade


class Timelapse:
    """A piece's thumbnails at `RATE` steps a second, from `start` seconds on. A step keeps its first frame's."""

    def __init__(self, start: float = 0) -> None:
        self._first = max(math.floor(start * RATE), 0)
        self._steps: list[int] = []
        self._thumbnails: list[Thumbnail] = []

    def add(self, time: float, thumbnail: Thumbnail) -> None:
        """Keep the next frame's thumbnail, unless its step already has one."""
        step = max(math.floor(time * RATE + 0.01), self._first)
        if not self._steps or step > self._steps[-1]:
            self._steps.append(step)
            self._thumbnails.append(thumbnail)

    @property
    def times(self) -> np.ndarray:
        """The seconds of every step from the first to the last, with those that have no frame of their own."""
        return np.arange(self._steps[0], self._steps[-1] + 1) / RATE

    def features(self) -> np.ndarray:
        """Return the network's input, with a row for each of `times`. A step without a frame repeats the last."""
        shown = np.searchsorted(self._steps, np.arange(self._steps[0], self._steps[-1] + 1), "right") - 1
        return features_of(inside_bars(self._thumbnails), shown)

    def transitions(self) -> list[tuple[float, float]]:
        """Find the gradual transitions, and return each one's start and end in seconds."""
        if len(self._steps) < RATE // 3:  # a third of a second is too little to judge
            return []
        inside, middle = chance_of("gradual", self.features()).T
        origin = self._steps[0]
        spans = [((origin + start) / RATE, (origin + end) / RATE) for start, end in transition_steps(inside, middle)]
        return [span for span in spans if self._changes_scene(*span)]

    def is_plain(self, start: float, end: float) -> bool:
        """Whether every picture between two times is one colour. If there is none, the next one decides."""
        first, stop = np.searchsorted(self._steps, (start * RATE, end * RATE - 1))
        return all(thumbnail.contrast < _PLAIN for thumbnail in self._thumbnails[first : max(stop, first + 1)])

    def _changes_scene(self, start: float, end: float) -> bool:
        """Tell whether the scene is lost over a span, and does not merely grow lighter, or gain a caption."""
        first, stop = np.searchsorted(self._steps, ((start - _SECONDS_BEYOND) * RATE, (end + _SECONDS_BEYOND) * RATE))
        if first == stop:
            return False
        pictures = inside_bars(self._thumbnails[first:stop])
        before = pictures[0]
        middle = pictures[len(pictures) // 2]
        after = pictures[-1]
        pairs = ((before, after), (before, middle), (middle, after))
        return any(mismatch(*pair).lost > _LEAST_LOST for pair in pairs)


def transition_steps(inside: np.ndarray, middle: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield the start and end of each gradual transition, in steps of the timelapse.

    For each step, `inside` is the probability that it lies in a transition, and `middle` that it lies in the middle
    half of one. A run of possible steps counts if either is high enough, and is split where `middle` dips.
    """
    for start, stop in _runs(inside > _POSSIBLY_INSIDE, _LONGEST_LAPSE):
        is_certain = np.count_nonzero(inside[start:stop] > _CERTAINLY_INSIDE) >= _LEAST_CERTAIN_STEPS
        if not is_certain and middle[start:stop].max() < _SURELY_MIDDLE:
            continue
        pauses = [start + pause for pause in _pauses(middle[start:stop])]
        # The run is widened by half a step at each end. The step of a pause is left to the shot between two
        # transitions, so the first ends just before it, and the second starts at the next step.
        starts = [start - 0.5, *(pause + 1 for pause in pauses)]
        ends = [*(pause - 0.25 for pause in pauses), stop + 0.5]
        yield from zip(starts, ends, strict=True)


def _pauses(middle: np.ndarray) -> Iterator[int]:
    """Yield the step that parts each two transitions in a run: where the probability of a middle dips lowest."""
    for (_, start), (stop, _) in pairwise(_runs(middle > _MIDDLE)):
        if middle[start:stop].min() < _BETWEEN_MIDDLES:
            yield start + int(middle[start:stop].argmin())


def _runs(is_set: np.ndarray, longest_lapse: int = 0) -> list[tuple[int, int]]:
    """Return the start and stop of each run of true values. Up to `longest_lapse` false ones do not end a run."""
    indices = np.flatnonzero(is_set)
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > longest_lapse + 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs if len(run)]
