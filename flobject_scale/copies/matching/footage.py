"""Runs of frames to compare: a source's stored ones, or nearly all of a stretch of video."""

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

COLUMNS = ("time", "shot_end", "crop", "height", "width", "image")
_IN_PHASE = 0.045  # seconds by which two stored frames may differ and be one moment
_LEAST_SIDE = 112


@dataclass(frozen=True)
class Footage:
    times: np.ndarray
    lumas: Sequence[np.ndarray]
    boxes: Sequence[Box]  # the part of its whole frame that each shows
    end: float
    is_dense: bool  # whether a frame stands for all the time up to the next
    shot_ends: Sequence[float] = ()  # of stored frames; those of one shot have the same

    @classmethod
    def of_proxy(cls, proxy: Proxy) -> Self:
        return cls(proxy.times, proxy.lumas, [Box()] * len(proxy.lumas), proxy.end, is_dense=True)

    @classmethod
    def of_rows(cls, rows: Sequence[dict[str, Any]]) -> Self:
        times = np.array([row["time"] or 0 for row in rows])
        boxes = [Box(*row["crop"]) for row in rows]
        ends = [row["shot_end"] or 0 for row in rows]
        return cls(times, list(map(_luma, rows)), boxes, ends[-1] if rows else 0, is_dense=False, shot_ends=ends)

    @classmethod
    def stored(cls, catalogue: Catalogue, source: Source, start: float, end: float) -> Self:
        return cls.of_rows(catalogue.frames_between(source, start, end, COLUMNS))

    def between(self, start: float, end: float) -> Self:
        first, stop = np.searchsorted(self.times, (start, end)).tolist()
        end = float(self.times[stop]) if stop < len(self.times) else self.end
        part = slice(first, stop)
        return type(self)(
            self.times[part], self.lumas[part], self.boxes[part], end, self.is_dense, self.shot_ends[part]
        )

    def retimed(self, speed: float) -> Self:
        """Return it on a clock that counts `speed` seconds for each of its own."""
        return replace(self, times=self.times * speed, end=self.end * speed)

    def turned(self, quarters: int) -> Self:
        """Return it turned anticlockwise."""
        lumas = [turned(luma, quarters) for luma in self.lumas]
        return replace(self, lumas=lumas, boxes=[box.turned(quarters) for box in self.boxes])

    def nearest(self, times: np.ndarray | float) -> np.ndarray:
        return np.searchsorted((self.times[1:] + self.times[:-1]) / 2, times)

    def shown_at(self, times: np.ndarray) -> np.ndarray:
        """Return the number of the frame of each moment, or -1 where it has none."""
        if not self.is_dense:
            return np.where(np.abs(self.times[nearest := self.nearest(times)] - times) <= _IN_PHASE, nearest, -1)
        return np.where(times < self.end, np.searchsorted(self.times, times + 0.02, "right") - 1, -1)

    def details(self, wanted: np.ndarray, chosen: Sequence[int] | np.ndarray | None = None) -> np.ndarray:
        """Return some frames' detail, or all frames', where `wanted` maps the grid into their whole frames."""
        numbers = range(len(self.times)) if chosen is None else chosen
        return np.array([detail(self.lumas[number], self.boxes[number], wanted) for number in numbers])


def source_video(catalogue: Catalogue, source: Source, settings: Settings) -> Video | None:
    with suppress(BadInputError, UnavailableError):
        if file := catalogue.unchanged_file(source, settings.source):
            return Video.open(file, settings)
    return None


def _luma(row: dict[str, Any]) -> np.ndarray:
    is_large = min(row["width"], row["height"]) >= 2 * _LEAST_SIDE
    flags = cv2.IMREAD_REDUCED_GRAYSCALE_2 if is_large else cv2.IMREAD_GRAYSCALE
    return cv2.imdecode(np.frombuffer(row["image"], np.uint8), flags)
