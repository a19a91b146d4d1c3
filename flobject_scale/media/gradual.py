"""Dissolves, fades and wipes, found after the event in thumbnails at an even pace.

In a transition the picture changes in a way that motion does not explain, each pixel passes straight from one value
to another, and in a dissolve detail sinks and comes back. A network weighs those signs over several lengths of time.
"""

import math

import cv2
import numpy as np

from flobject_scale.jit import kernel
from flobject_scale.media.mismatch import mismatch
from flobject_scale.media.networks import chance_of
from flobject_scale.media.thumbnails import Thumbnail, inside_bars

RATE = 15  # steps a second

_REACHES = (1, 2, 4, 8, 16)  # steps on each side
_SURE, _POSSIBLE = 0.75, 0.15  # a transition is a run of possible steps, some of which are sure
_LEAST_SURE = 2
_BEYOND, _LEAST_LOST = 0.2, 0.2  # seconds on each side, and the share of texture that must differ there
_PLAIN = 3  # the contrast of a picture in the middle of a fade
_CHANGED = 12  # grey levels
_BLOCK = (6, 8)


class Timelapse:
    """The first thumbnail of each step, from `start` on."""

    def __init__(self, start: float = 0) -> None:
        self._first = max(math.floor(start * RATE), 0)
        self._steps: list[int] = []
        self._thumbnails: list[Thumbnail] = []

    def add(self, time: float, thumbnail: Thumbnail) -> None:
        step = max(math.floor(time * RATE + 0.01), self._first)
        if not self._steps or step > self._steps[-1]:
            self._steps.append(step)
            self._thumbnails.append(thumbnail)

    @property
    def times(self) -> np.ndarray:
        return np.arange(self._steps[0], self._steps[-1] + 1) / RATE

    def transitions(self) -> list[tuple[float, float]]:
        """Return when each begins and ends."""
        if len(self._steps) < RATE // 3:
            return []
        chances, times = chance_of("gradual", self.features()), self.times
        edges = np.flatnonzero(np.diff(chances > _POSSIBLE, prepend=False, append=False)).reshape(-1, 2)
        sure = [(start, stop) for start, stop in edges if (chances[start:stop] > _SURE).sum() >= _LEAST_SURE]
        spans = [(float(times[start] - 0.5 / RATE), float(times[stop - 1] + 1.5 / RATE)) for start, stop in sure]
        return [span for span in spans if self._changes_scene(*span)]

    def is_plain(self, start: float, end: float) -> bool:
        """Whether every picture between two times is one colour."""
        return all(each.contrast < _PLAIN for each in self._between(start, end - 1 / RATE))

    def _changes_scene(self, start: float, end: float) -> bool:
        """Whether the picture is lost on the way, and does not merely grow lighter, or gain a caption or an object."""
        pictures = self._between(start - _BEYOND, end + _BEYOND)
        pictures = pictures and inside_bars(pictures)
        ways = ((0, -1), (0, len(pictures) // 2), (len(pictures) // 2, -1)) if pictures else ()
        return any(mismatch(pictures[first], pictures[last]).lost > _LEAST_LOST for first, last in ways)

    def _between(self, start: float, end: float) -> list[Thumbnail]:
        return self._thumbnails[slice(*np.searchsorted(self._steps, (start * RATE, end * RATE)))]

    def features(self) -> np.ndarray:
        """Return a row for each of `times`."""
        shown = np.searchsorted(self._steps, np.arange(self._steps[0], self._steps[-1] + 1), "right") - 1
        parts = (
            (cv2.resize(each.fine, None, fx=0.5, fy=0.5), each.coarse, each.chroma)
            for each in inside_bars(self._thumbnails)
        )
        half, coarse, chroma = map(np.array, zip(*parts, strict=True))
        count = len(half)
        blurred = cv2.resize(coarse.reshape(-1, coarse.shape[2]), None, fx=2, fy=2).reshape(half.shape)
        luma, colour = (each.reshape(count, -1).astype(np.int16) for each in (coarse, chroma))
        detail = np.subtract(half, blurred, dtype=np.int16).reshape(count, -1)
        contrast, mean = luma.std(axis=1, dtype=np.float32), luma.mean(axis=1, dtype=np.float32)
        shapes = (luma - mean[:, None].astype(np.int16), detail)
        energies = [np.sqrt(_compared(each, shown, shown, shown)[:, 3]) + 0.5 for each in shapes]
        levels = np.sort(luma[:, ::5], axis=1)
        columns = [np.log(contrast[shown] + 1), mean[shown] / 128, np.log(energies[1])]
        steps = np.arange(len(shown))
        for reach in _REACHES:
            before, after = (np.clip(steps + side * reach, 0, len(steps) - 1) for side in (-1, 1))
            trio = shown[before], shown, shown[after]
            scale = np.maximum(contrast[trio[0]], contrast[trio[2]]) + 4
            across, way, nearer, _, changed, squares, onward = _compared(luma, *trio).T
            columns += [np.log((across + 0.2) / scale), np.log((way + 0.3) / (across + 0.3)), changed, onward]
            columns += [nearer / (across + 0.3), np.log((np.sqrt(squares) + 0.3) / (across + 0.3))]
            columns += [np.abs(mean[trio[0]] - mean[trio[2]]) / (across + 0.3)]
            for each in (colour, levels):
                across, way = _compared(each, *trio).T[:2]
                columns += [np.log(across + 0.2), np.log((way + 0.3) / (across + 0.3))]
            for each, energy in zip(shapes, energies, strict=True):
                first, last, compared = energy[before], energy[after], _compared(each, *trio)
                columns += [compared[:, 3] / (first * last), compared[:, 6]]
                columns += [np.log(2 * energy / (first + last)), np.abs(np.log(first / last))]
        for pictures, reach in ((half, 1), (coarse, 1), (coarse, 2)):
            before, after = shown[np.maximum(steps - reach, 0)], shown[np.minimum(steps + reach - 1, len(steps) - 1)]
            total, left, *lines = _not_motion(pictures, before, after).T
            columns += [np.log((left + 0.3) / (contrast[shown] + 4)), (left + 0.1) / (total + 0.3)]
            columns += [np.log((np.maximum(*lines) + 0.3) / (left + 0.3))]
        return np.column_stack(columns).astype(np.float32)


@kernel
def _compared(rows: np.ndarray, before: np.ndarray, middle: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Compare trios of rows, by means over their items.

    The columns are: the distance between the ends; that by way of the middle; that from the middle to the nearer end;
    the ends' product; the share that changed; the squared distance; and the cosine between the two steps.
    """
    result = np.empty((len(middle), 7), np.float32)
    for step in range(len(middle)):
        first, own, last = rows[before[step]], rows[middle[step]], rows[after[step]]
        across = way = nearer = product = changed = early = late = onward = np.int32(0)
        for item in range(len(own)):
            a, m, b = np.int32(first[item]), np.int32(own[item]), np.int32(last[item])
            there, on, whole = np.int32(m - a), np.int32(b - m), np.int32(abs(b - a))
            across, way = np.int32(across + whole), np.int32(way + abs(there) + abs(on))
            nearer, product = np.int32(nearer + min(abs(there), abs(on))), np.int32(product + a * b)
            early, late = np.int32(early + there * there), np.int32(late + on * on)
            changed, onward = np.int32(changed + (whole > _CHANGED)), np.int32(onward + there * on)
        for column, total in enumerate((across, way, nearer, product, changed)):
            result[step, column] = total / len(own)
        result[step, 5] = (early + late + 2 * onward) / len(own)
        result[step, 6] = onward / (np.sqrt(float(early) * late) + 0.1 * len(own))
    return result


@kernel
def _not_motion(pictures: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return pairs' mean difference; what is left after a Lucas-Kanade step in each block; and the most in a line.

    Lines are columns, and then rows. The edge of a wipe is one.
    """
    height, width = pictures.shape[1:]
    result = np.zeros((len(before), 4), np.float32)
    across, down, change = np.zeros((3, height, width), np.float32)
    columns, rows = np.empty(width, np.float32), np.empty(height, np.float32)
    for step in range(len(before)):
        if before[step] == after[step]:
            continue
        a, b = pictures[before[step]], pictures[after[step]]
        for y in range(1, height - 1):
            for x in range(1, width - 1):
                across[y, x] = np.int32(a[y, x + 1]) + b[y, x + 1] - a[y, x - 1] - b[y, x - 1]
                down[y, x] = np.int32(a[y + 1, x]) + b[y + 1, x] - a[y - 1, x] - b[y - 1, x]
                change[y, x] = np.int32(b[y, x]) - a[y, x]
        columns[:], rows[:], total = 0, 0, np.float32(0)
        for top in range(0, height, _BLOCK[0]):
            for left in range(0, width, _BLOCK[1]):
                xx = yy = np.float32(100)
                xy = xt = yt = np.float32(0)
                for y in range(np.uintp(top), np.uintp(top + _BLOCK[0])):
                    for x in range(np.uintp(left), np.uintp(left + _BLOCK[1])):
                        dx, dy, dt = across[y, x], down[y, x], change[y, x]
                        xx, yy, xy, xt, yt = xx + dx * dx, yy + dy * dy, xy + dx * dy, xt + dx * dt, yt + dy * dt
                u, v = (yy * xt - xy * yt) / (xx * yy - xy * xy), (xx * yt - xy * xt) / (xx * yy - xy * xy)
                for y in range(np.uintp(top), np.uintp(top + _BLOCK[0])):
                    for x in range(np.uintp(left), np.uintp(left + _BLOCK[1])):
                        rest = abs(change[y, x] - u * across[y, x] - v * down[y, x])
                        columns[x], rows[y], total = columns[x] + rest, rows[y] + rest, total + abs(change[y, x])
        result[step, 0], result[step, 1] = total / a.size, rows.sum() / a.size
        result[step, 2], result[step, 3] = columns.max() / height, rows.max() / width
    return result
