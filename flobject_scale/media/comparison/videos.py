"""A span of two videos, decoded in step."""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import IO, NamedTuple

import av
import cv2
import numpy as np

from flobject_scale.media.colour import HDR
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap
from flobject_scale.media.comparison.measures import (
    INTERLACED,
    Extras,
    Interval,
    MomentMeasures,
    Overview,
    SpanMeasures,
)
from flobject_scale.media.comparison.overlap import Overlap, cut_out
from flobject_scale.media.comparison.pictures import IN_FRAMES, compare_pictures
from flobject_scale.media.comparison.soundtracks import compare_sound
from flobject_scale.media.comparison.thumbnails import (
    THUMBNAIL_LINES,
    Thumbnails,
    changes_outside,
    differences_of,
    motion_and_repeats,
    shown_at,
    widened,
)
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video import animation
from flobject_scale.media.video.container import open_video
from flobject_scale.media.video.render import Renderer, display_size, has_alpha, orientation
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.difference import matched_tones
from flobject_scale.vision.picture import Box, grey, working_size

_MARGIN = 0.6  # seconds that are read on each side of a span, for its frames' neighbours and for uneven ends
_LEAST_SAMPLES = 5  # moments of a span that are compared at full size
_MOST_SECONDS_A_SAMPLE = 3.0
_FIRST_SAMPLE_AT = 0.37  # of an interval; an odd share keeps samples off key frames, which are better than the rest
_MOST_CANDIDATES = 8  # frames of each video among which a sample's two are chosen
_SAMPLE_SECONDS = 0.09  # within which a sample's two frames are chosen
_SAME_ASPECT = 0.04  # the log of the ratio of two aspect ratios
_ROUNDED_PIXELS = 1.5  # by which the thumbnails of one picture at two sizes can differ
_TONE_SAMPLES = 24  # moments at which the two videos' brightness is matched
_AS_ALIKE = 0.2  # in correlation, beside the frames that are most alike
# A difference that starts within these seconds of a decoding error is put down to that error.
_BEFORE_AN_ERROR = 1.0
_AFTER_AN_ERROR = 0.5


class _Frame(NamedTuple):
    """A decoded frame of either video."""

    time: float  # on the first video's clock
    side: int  # 0 for the first video, 1 for the second
    decoded: av.VideoFrame
    thumbnail: np.ndarray


class _TimedSample(NamedTuple):
    """One moment that was compared at full size."""

    time: float
    sample: MomentMeasures
    differing: np.ndarray  # a coarse mask over the common part


class _Side:
    """One of the two videos. Iterating decodes it, and records each frame's time and thumbnail, and any errors."""

    def __init__(
        self, number: int, reader: PieceReader, clock: TimeMap, overlap: Overlap, sizes: list[tuple[int, int]]
    ) -> None:
        """`sizes` is shared by both sides, and gets each one's size of thumbnails."""
        self._sizes = sizes
        self._number = number
        self._reader = reader
        self._clock = clock  # to the first video's time
        self._overlap = overlap
        self._renderer = Renderer()
        self._full_renderer = Renderer(keeps_both_fields=True)
        self.times: list[float] = []
        self.thumbnails: list[np.ndarray] = []  # of the whole frame
        self.error_times: list[float] = []

    def __iter__(self) -> Iterator[_Frame]:
        """Decode the video, and yield each frame with its thumbnail and its time on the first video's clock."""
        errors = 0
        size = None
        for frame, time, _ in self._reader:
            size = size or self._thumbnail_size(frame)
            self.times.append(self._clock(time))
            self.thumbnails.append(self._upright(self._renderer.luma(frame, *size)))
            if self._reader.errors > errors:
                errors = self._reader.errors
                self.error_times.append(self.times[-1])
            yield _Frame(self.times[-1], self._number, frame, self.thumbnails[-1])

    @property
    def end(self) -> float:
        """When the last frame ends, on the first video's clock."""
        return self._clock(self._reader.end)

    def picture(self, frame: av.VideoFrame) -> np.ndarray:
        """Return a frame as upright RGB at its coded size, with both fields, so that no detail is lost to scaling."""
        size = (frame.height, frame.width) if orientation(frame)[0] else (frame.width, frame.height)
        return self._upright(self._full_renderer.render(frame, *size))

    def _thumbnail_size(self, frame: av.VideoFrame) -> tuple[int, int]:
        """Return a width and height for whole frames at which the common part has about `THUMBNAIL_LINES`."""
        short_side = round(THUMBNAIL_LINES / np.sqrt(self._overlap.boxes[self._number].area))
        self._sizes.append(working_size(*display_size(frame, self._reader.pixel_shape), short_side))
        # Sizes that differ only by rounding become one. Resizing one side again would blur it, and pass for an overlay.
        return next(size for size in self._sizes if math.dist(size, self._sizes[-1]) <= _ROUNDED_PIXELS)

    def _upright(self, picture: np.ndarray) -> np.ndarray:
        """Turn and mirror a picture of the second video as the first is. One of the first stays as it is."""
        return self._overlap.upright(picture) if self._number else picture


def overview_of(
    files: Sequence[IO[bytes]], pieces: Sequence[Sequence[Piece]], clock: TimeMap, on_frame: Callable[[], None]
) -> Overview:
    """Compare two videos' sound, and list their extras. `clock` maps the first's time to the second's."""
    first_pieces = [survey[0] for survey in pieces]
    sound_losses = compare_sound(files, first_pieces, clock, on_frame)
    extras = [_extras_of(file, piece) for file, piece in zip(files, first_pieces, strict=True)]
    return Overview(pieces, sound_losses, extras)


def compare_span(
    files: Sequence[IO[bytes]],
    pieces: Sequence[Sequence[Piece]],
    alignment: FileAlignment,
    span: Interval,
    on_frame: Callable[[], None],
) -> SpanMeasures:
    """Decode two videos over a span of the first's clock, and measure how they differ.

    Every frame is compared as a thumbnail, and a few at full size. `pieces` has each video's survey.
    """
    overlap = Overlap.of(alignment.view)
    sides = []
    thumbnail_sizes: list[tuple[int, int]] = []
    for number, clock in enumerate((TimeMap(), alignment.clock)):
        start = max(clock(span[0] - _MARGIN), 0.0)
        stop = clock(span[1] + _MARGIN)
        piece = next((piece for piece in pieces[number] if start < piece.span[1]), pieces[number][-1])
        # A margin, however small, makes the reader also yield the frame that is already on show at `start`.
        reader = PieceReader(files[number], piece, on_frame, span=(start, stop), margin=1e-6)
        sides.append(_Side(number, reader, clock.inverse(), overlap, thumbnail_sizes))

    samples = []
    fitted_boxes = []
    for first, second in _frames_to_compare(sides, span, overlap):
        pictures = sides[0].picture(first.decoded), sides[1].picture(second.decoded)
        fitted = overlap.refitted(grey(pictures[0]), grey(pictures[1]))
        sample, differing = compare_pictures(*pictures, fitted, IN_FRAMES)
        samples.append(_TimedSample(first.time, sample, differing))
        fitted_boxes.append(fitted.box)
        on_frame()
    if fitted_boxes:
        overlap = overlap._replace(box=Box(*np.median(fitted_boxes, axis=0).tolist()))
    if not all(side.times for side in sides):
        return _nothing_shared(sides, span)
    return _summary(sides, span, overlap, samples)


def _frames_to_compare(sides: list[_Side], span: Interval, overlap: Overlap) -> Iterator[tuple[_Frame, _Frame]]:
    """Decode both videos to the end, and every few seconds yield one frame of each to compare at full size.

    The two are the most alike among the frames near that time, since the clocks may be a frame apart.
    """
    interval = min((span[1] - span[0]) / _LEAST_SAMPLES, _MOST_SECONDS_A_SAMPLE)
    sample_time = span[0] + _FIRST_SAMPLE_AT * interval
    candidates: tuple[list[_Frame], list[_Frame]] = [], []  # from each video
    for frame in heapq.merge(*sides, key=lambda frame: frame.time):
        if frame.time > sample_time + _SAMPLE_SECONDS and all(candidates):
            if sample_time < span[1]:
                yield min(product(*candidates), key=lambda pair: _distance(pair[0], pair[1], overlap))
            sample_time = max(sample_time + interval, frame.time)
            candidates = candidates[0][-1:], candidates[1][-1:]
        if frame.time < sample_time:  # only the frame on show at that time is kept
            candidates[frame.side].clear()
        candidates[frame.side].append(frame)
        del candidates[frame.side][:-_MOST_CANDIDATES]


def _distance(first: _Frame, second: _Frame, overlap: Overlap) -> float:
    """Return the L2 distance between two frames' thumbnails, over the part that both show."""
    size = overlap.common_size(first.thumbnail, second.thumbnail, THUMBNAIL_LINES)
    return cv2.norm(*overlap.parts(first.thumbnail, second.thumbnail, size))


def _nothing_shared(sides: list[_Side], span: Interval) -> SpanMeasures:
    """Return the measures of a span in which one video, or both, has no frames."""
    zeros = np.zeros(2, int)
    return SpanMeasures(
        samples=[],
        extents=[(side.times[0], side.end) if side.times else None for side in sides],
        changes_outside=np.ones(2, bool),
        counts=zeros,
        moving=zeros,
        repeated=zeros,
        nearly_repeated=zeros,
        missing=zeros,
        has_errors=np.array([bool(side.error_times) for side in sides]),
        unshared=[span],
        differs=False,
        has_fixed_difference=False,
        overlaid=None,
        has_other_aspect=False,
    )


def _summary(sides: list[_Side], span: Interval, overlap: Overlap, samples: list[_TimedSample]) -> SpanMeasures:
    """Return the measures of a span, from the thumbnails of two decoded videos and the `samples` at full size.

    Differences that lie outside the span, or that a decoding error explains, are left out.
    """
    thumbnails = _aligned_thumbnails(sides, overlap)
    differences = differences_of(*thumbnails)
    damaged = _due_to_damage([*differences.unshared, *differences.marginal], sides)

    def is_relevant(start: float, end: float) -> bool:
        """Tell whether a difference is in the span, not just in its margins, and no decoding error explains it."""
        is_in_span = start < span[1] and end >= span[0]
        return is_in_span and not any(start <= last and end >= first for first, last in damaged)

    counts, moving, repeated, nearly_repeated = np.array([_frame_counts(video, span) for video in thumbnails]).T
    return SpanMeasures(
        samples=[_apart_from(differences.fixed, timed) for timed in samples if is_relevant(timed.time, timed.time)],
        extents=[(side.times[0], side.end) for side in sides],
        changes_outside=np.array([changes_outside(*thumbnails), changes_outside(*thumbnails[::-1])]),
        counts=counts,
        moving=moving,
        repeated=repeated,
        nearly_repeated=nearly_repeated,
        missing=np.array([sum(is_relevant(time, time) for time in times) for times in differences.missing]),
        has_errors=np.array([bool(side.error_times) for side in sides]),
        unshared=[interval for interval in differences.unshared if is_relevant(*interval)],
        differs=any(is_relevant(*interval) for interval in differences.marginal),
        has_fixed_difference=bool(differences.fixed.any()),
        overlaid=differences.overlaid,
        has_other_aspect=_has_other_aspect(sides, overlap),
    )


def _due_to_damage(intervals: list[Interval], sides: list[_Side]) -> list[Interval]:
    """Return the intervals that start close to a decoding error in either video."""
    error_times = sides[0].error_times + sides[1].error_times
    return [
        (start, end)
        for start, end in intervals
        if any(-_BEFORE_AN_ERROR < start - time < _AFTER_AN_ERROR for time in error_times)
    ]


def _apart_from(fixed: np.ndarray, timed: _TimedSample) -> MomentMeasures:
    """Return the sample, with `differs` true only for a difference outside the `fixed` cells, such as a logo's."""
    is_fixed = cv2.resize(widened(fixed).astype(np.float32), timed.differing.shape[::-1]) > 0
    return timed.sample._replace(differs=bool((timed.differing & ~is_fixed).any()))


def _frame_counts(video: Thumbnails, span: Interval) -> list[int]:
    """Count a video's frames in the span: all, those amid motion, and the repeats and near repeats among those."""
    is_in_span = (video.times >= span[0]) & (video.times < span[1])
    return [is_in_span.sum(), *(flags[is_in_span].sum() for flags in motion_and_repeats(video.pictures))]


def _has_other_aspect(sides: list[_Side], overlap: Overlap) -> bool:
    """Tell whether a player shows the common part wider in one video than in the other."""
    shapes = [box.of(side.thumbnails[0]).shape for side, box in zip(sides, overlap.boxes, strict=True)]
    first, second = (width / height for height, width in shapes)
    return bool(abs(np.log(first / second)) > _SAME_ASPECT)


def _aligned_thumbnails(sides: list[_Side], overlap: Overlap) -> list[Thumbnails]:
    """Return each video's thumbnails, cropped to the common part, at one size and with matched brightness."""
    size = overlap.common_size(sides[0].thumbnails[0], sides[1].thumbnails[0], THUMBNAIL_LINES)
    parts = []
    for side, box in zip(sides, overlap.inner_boxes, strict=True):
        parts.append(np.array([cut_out(thumbnail, box, size) for thumbnail in side.thumbnails]))
    # Brightness is matched on frames of the same times, and only on those that look alike. Otherwise another frame
    # rate, or a shot that only one video has, would skew it.
    times = np.linspace(max(side.times[0] for side in sides), min(side.times[-1] for side in sides), _TONE_SAMPLES)
    first = parts[0][shown_at(sides[0].times, times)]
    second = parts[1][shown_at(sides[1].times, times)]
    correlations = np.array(
        [cv2.matchTemplate(*pair, cv2.TM_CCOEFF_NORMED).item() for pair in zip(first, second, strict=True)]
    )
    are_alike = correlations >= correlations.max() - _AS_ALIKE
    curves, _ = matched_tones(first[are_alike], second[are_alike])
    return [
        Thumbnails(np.array(side.times), curve[part], side.end)
        for side, curve, part in zip(sides, curves, parts, strict=True)
    ]


def _extras_of(file: IO[bytes], piece: Piece) -> Extras:
    """Return, in words, what a video holds beside its picture and sound, and what its format has beyond the usual."""
    if piece.codec in animation.CODECS:
        return Extras()
    with open_video(file) as (container, stream):
        contents = {f"subtitle track {number}" for number, _ in enumerate(container.streams.subtitles, 1)}
        if any(other is not stream and other.frames > 1 for other in container.streams.video):
            contents.add("a second picture track")
    if piece.timecode:
        contents.add(f"the timecode {piece.timecode}")
    formats = set()
    timed = next(iter(PieceReader(file, piece)), None)
    if timed:
        pixel_format = timed.frame.format
        if timed.frame.color_trc in HDR:
            contents.add("HDR")
        if timed.frame.interlaced_frame:
            formats.add(INTERLACED)
        if pixel_format.components[0].bits > 8:
            formats.add("deep colour")
        if pixel_format.is_rgb or pixel_format.chroma_height(2) == 2:  # as in 4:2:2 and 4:4:4
            formats.add("colour on every line")
        if has_alpha(timed.frame) and not pixel_format.has_palette:
            formats.add("transparency")
    return Extras(frozenset(contents), frozenset(formats))
