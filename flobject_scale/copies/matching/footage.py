"""Sequences of grey frames to compare: a source's stored frames, or a decoded span of video."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import cv2
import numpy as np

from flobject_scale.errors import BadInputError, UnavailableError
from flobject_scale.media.pieces import Proxy
from flobject_scale.media.video.handle import Video
from flobject_scale.settings import Settings
from flobject_scale.store.catalogue import Catalogue
from flobject_scale.store.entries import Source
from flobject_scale.vision.picture import Box, turned
from flobject_scale.vision.registration import detail

COLUMNS = ("time", "shot_end", "crop", "height", "width", "image")  # that `Footage.of_rows` needs

_SAME_MOMENT = 0.045  # seconds by which a stored frame's time may be off, and it still show that moment
_ROUNDING = 0.02  # seconds by which a decoded frame may start late, and still be the one on screen
_MIN_SIDE = 112  # pixels


@dataclass(frozen=True)
class Footage:
    """Grey frames in order of time. Decoded video is dense, and stored frames are sparse samples."""

    times: np.ndarray  # (frames,) seconds
    lumas: Sequence[np.ndarray]
    boxes: Sequence[Box]  # the part of the whole frame that each luma shows
    end: float  # seconds
    is_dense: bool  # whether each frame is on screen until the next one
    shot_ends: Sequence[float] = ()  # only for stored frames; frames of one shot have the same value

    @classmethod
    def of_proxy(cls, proxy: Proxy) -> Self:
        """Return dense footage from a decoded span of video."""
        return cls(proxy.times, proxy.lumas, [Box()] * len(proxy.lumas), proxy.end, is_dense=True)

    @classmethod
    def of_rows(cls, rows: Sequence[dict[str, Any]]) -> Self:
        """Return sparse footage from stored frames' rows, which have `COLUMNS`. A still is at time 0."""
        shot_ends = [row["shot_end"] or 0 for row in rows]
        return cls(
            times=np.array([row["time"] or 0 for row in rows]),
            lumas=[_decode_luma(row) for row in rows],
            boxes=[Box(*row["crop"]) for row in rows],
            end=shot_ends[-1] if rows else 0,
            is_dense=False,
            shot_ends=shot_ends,
        )

    @classmethod
    def stored(cls, catalogue: Catalogue, source: Source, start: float, end: float) -> Self:
        """Read a source's stored frames between two times."""
        return cls.of_rows(catalogue.frames_between(source, start, end, COLUMNS))

    def between(self, start: float, end: float) -> Self:
        """Return the frames from `start` up to `end`, in seconds. The result lasts until the first frame left out."""
        first, stop = np.searchsorted(self.times, (start, end)).tolist()
        return replace(
            self,
            times=self.times[first:stop],
            lumas=self.lumas[first:stop],
            boxes=self.boxes[first:stop],
            end=float(self.times[stop]) if stop < len(self.times) else self.end,
            shot_ends=self.shot_ends[first:stop],
        )

    def only_at(self, time: float) -> Self:
        """Return footage of just the frame that has exactly this time."""
        return self.between(time, time + 1e-6)

    def retimed(self, speed: float) -> Self:
        """Return the same frames with their times multiplied by `speed`."""
        return replace(self, times=self.times * speed, end=self.end * speed)

    def turned(self, quarters: int) -> Self:
        """Return the frames rotated anticlockwise by that many quarter turns."""
        lumas = [turned(luma, quarters) for luma in self.lumas]
        return replace(self, lumas=lumas, boxes=[box.turned(quarters) for box in self.boxes])

    def nearest(self, times: np.ndarray | float) -> np.ndarray:
        """Return the number of the frame that is nearest to each time."""
        midpoints = (self.times[1:] + self.times[:-1]) / 2
        return np.searchsorted(midpoints, times)

    def shown_at(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the frame that shows each time, or -1 where no frame does.

        A frame of decoded video lasts until the next one, while a stored frame shows only its own instant.
        """
        if self.is_dense:
            on_screen = np.searchsorted(self.times, times + _ROUNDING, "right") - 1
            return np.where(times < self.end, on_screen, -1)
        nearest = self.nearest(times)
        return np.where(np.abs(self.times[nearest] - times) <= _SAME_MOMENT, nearest, -1)

    def neighbours(self, number: int) -> list[int]:
        """Return the numbers of the frames just before and after one, if there are any."""
        return [other for other in (number - 1, number + 1) if 0 <= other < len(self.times)]

    def details(self, region: np.ndarray, numbers: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """Return the local contrast of one region of the numbered frames, or of all, as (frames, rows, columns).

        `region` is the 3 x 3 transform from fractions of the result to fractions of the whole frame.
        """
        if numbers is None:
            numbers = range(len(self.times))
        return np.array([detail(self.lumas[number], self.boxes[number], region) for number in numbers])


def source_video(catalogue: Catalogue, source: Source, settings: Settings) -> Video | None:
    """Open a source's original file. Return None if it is missing, changed or unreadable."""
    with suppress(BadInputError, UnavailableError):
        if file := catalogue.unchanged_file(source, settings.source):
            return Video.open(file, settings)
    return None


def _decode_luma(row: dict[str, Any]) -> np.ndarray:
    """Decode a stored frame's JPEG in grey, at half size if that leaves enough pixels."""
    is_large = min(row["width"], row["height"]) >= 2 * _MIN_SIDE
    flags = cv2.IMREAD_REDUCED_GRAYSCALE_2 if is_large else cv2.IMREAD_GRAYSCALE
    return cv2.imdecode(np.frombuffer(row["image"], np.uint8), flags)
