"""A span of two videos, decoded in step."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import IO, NamedTuple

import av
import cv2
import numpy as np

from flobject_scale.media.colour import HDR
from flobject_scale.media.comparison.alignment import Alignment, TimeMap
from flobject_scale.media.comparison.measures import INTERLACED, Extras, Frames, Interval, Overview, Sample
from flobject_scale.media.comparison.overlap import Overlap, cut_out
from flobject_scale.media.comparison.pictures import IN_FRAMES, compare_pictures
from flobject_scale.media.comparison.soundtracks import compare_sound
from flobject_scale.media.comparison.thumbnails import (
    THUMBNAIL_LINES,
    Thumbnails,
    changes_outside,
    differences_of,
    motion_and_repeats,
    widened,
)
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video import animation
from flobject_scale.media.video.container import open_video
from flobject_scale.media.video.render import Renderer, display_shape, has_alpha, orientation
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.vision.difference import matched_tones
from flobject_scale.vision.picture import Box, grey, working_shape

_MARGIN = 0.6  # seconds that are read on each side of a span, for its frames' neighbours and for uneven ends
_LEAST_SAMPLES, _MOST_SECONDS_A_SAMPLE = 5, 3.0
_SAMPLE_SECONDS = 0.09  # within which a sample's two frames are chosen
_SAME_SHAPE = 0.04
_AS_ALIKE = 0.2  # in correlation, beside the frames that are most alike
_BEFORE_AN_ERROR, _AFTER_AN_ERROR = 1.0, 0.5  # seconds in which a difference that starts is put down to it


class _Frame(NamedTuple):
    time: float  # on the first video's clock
    side: int  # 0 for the first video, 1 for the second
    decoded: av.VideoFrame
    thumbnail: np.ndarray


class _Side:
    """One of the two videos. Iterating over it fills its lists."""

    def __init__(self, number: int, reader: PieceReader, clock: TimeMap, overlap: Overlap) -> None:
        self._number = number
        self._reader = reader
        self._clock = clock  # to the first video's time
        self._overlap = overlap
        self._renderer = Renderer()
        self._weaver = Renderer(keeps_both_fields=True)
        self.times: list[float] = []
        self.thumbnails: list[np.ndarray] = []  # of the whole frame
        self.error_times: list[float] = []

    def __iter__(self) -> Iterator[_Frame]:
        errors = 0
        shape = None
        for frame, time, _ in self._reader:
            side = round(THUMBNAIL_LINES / np.sqrt(self._overlap.boxes[self._number].area))
            shape = shape or working_shape(*display_shape(frame, self._reader.pixel_shape), side)
            self.times.append(self._clock(time))
            self.thumbnails.append(self._upright(self._renderer.luma(frame, *shape)))
            if self._reader.errors > errors:
                errors = self._reader.errors
                self.error_times.append(self.times[-1])
            yield _Frame(self.times[-1], self._number, frame, self.thumbnails[-1])

    @property
    def end(self) -> float:
        return self._clock(self._reader.end)

    def picture(self, frame: av.VideoFrame) -> np.ndarray:
        """Return a frame as RGB with all of its pixels, whatever their shape."""
        shape = (frame.height, frame.width) if orientation(frame)[0] else (frame.width, frame.height)
        return self._upright(self._weaver.render(frame, *shape))

    def _upright(self, picture: np.ndarray) -> np.ndarray:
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
    alignment: Alignment,
    span: Interval,
    on_frame: Callable[[], None],
) -> Frames:
    """Compare two videos over a span of the first's clock. Each comes with the pieces that its span may start in."""
    overlap = Overlap.of(alignment.view)
    sides = []
    for number, clock in enumerate((TimeMap(), alignment.clock)):
        start = max(clock(span[0] - _MARGIN), 0.0)
        piece = next((piece for piece in pieces[number] if start < piece.span[1]), pieces[number][-1])
        reader = PieceReader(files[number], piece, on_frame, span=(start, clock(span[1] + _MARGIN)), margin=1e-6)
        sides.append(_Side(number, reader, clock.inverse(), overlap))

    samples, masks, boxes = [], [], []
    for first, second in _sampled_pairs(sides, span, overlap):
        pictures = sides[0].picture(first.decoded), sides[1].picture(second.decoded)
        fitted = overlap.refitted(grey(pictures[0]), grey(pictures[1]))
        sample, mask = compare_pictures(*pictures, fitted, IN_FRAMES)
        samples.append((first.time, sample))
        masks.append(mask)
        boxes.append(fitted.box)
        on_frame()
    if boxes:
        overlap = overlap._replace(box=Box(*np.median(boxes, axis=0).tolist()))
    return _summary(sides, span, overlap, samples, masks)


def _sampled_pairs(sides: list[_Side], span: Interval, overlap: Overlap) -> Iterator[tuple[_Frame, _Frame]]:
    """Decode both videos, and yield now and then the two frames near one time that are most alike."""
    every = min((span[1] - span[0]) / _LEAST_SAMPLES, _MOST_SECONDS_A_SAMPLE)
    due = span[0] + 0.37 * every  # off the key frames, which are better than the rest
    held: tuple[list[_Frame], list[_Frame]] = [], []
    for frame in heapq.merge(*sides, key=lambda frame: frame.time):
        if frame.time > due + _SAMPLE_SECONDS and all(held):
            if due < span[1]:
                yield min(product(*held), key=lambda pair: _distance(pair[0], pair[1], overlap))
            due = max(due + every, frame.time)
            held = held[0][-1:], held[1][-1:]
        if frame.time < due:  # only the frame on show at that time is kept
            held[frame.side].clear()
        held[frame.side].append(frame)
        del held[frame.side][:-8]


def _distance(first: _Frame, second: _Frame, overlap: Overlap) -> float:
    shape = overlap.shape(first.thumbnail, second.thumbnail, THUMBNAIL_LINES)
    return cv2.norm(*overlap.parts(first.thumbnail, second.thumbnail, shape))


def _summary(
    sides: list[_Side], span: Interval, overlap: Overlap, samples: list[tuple[float, Sample]], masks: list[np.ndarray]
) -> Frames:
    extents = [(side.times[0], side.end) if side.times else None for side in sides]
    has_errors = np.array([bool(side.error_times) for side in sides])
    if None in extents:
        nothing = np.zeros(2, int)
        return Frames(
            [],
            extents,
            np.ones(2, bool),
            nothing,
            nothing,
            nothing,
            nothing,
            has_errors,
            [span],
            False,
            False,
            None,
            False,
        )

    both = _aligned_thumbnails(sides, overlap)
    differences = differences_of(*both)
    error_times = np.array([time for side in sides for time in side.error_times])

    def is_damage(interval: Interval) -> bool:
        delays = interval[0] - error_times
        return bool(np.any((delays > -_BEFORE_AN_ERROR) & (delays < _AFTER_AN_ERROR)))

    damaged = [interval for interval in (*differences.unshared, *differences.marginal) if is_damage(interval)]

    def is_unexplained(start: float, end: float) -> bool:
        is_own = start < span[1] and end >= span[0]
        return is_own and not any(start <= last and end >= first for first, last in damaged)

    measured = []
    for (time, sample), mask in zip(samples, masks, strict=True):
        fixed = cv2.resize(widened(differences.fixed).astype(np.float32), mask.shape[::-1]) > 0
        if is_unexplained(time, time):
            measured.append(sample._replace(differs=bool((mask & ~fixed).any())))

    counts = np.zeros((3, 2), int)
    for number, thumbnails in enumerate(both):
        is_own = (thumbnails.times >= span[0]) & (thumbnails.times < span[1])
        is_moving, is_repeat = motion_and_repeats(thumbnails.pictures)
        counts[:, number] = is_own.sum(), is_moving[is_own].sum(), is_repeat[is_own].sum()
    return Frames(
        samples=measured,
        extents=extents,
        changes_outside=np.array([changes_outside(*both), changes_outside(*both[::-1])]),
        counts=counts[0],
        moving=counts[1],
        repeated=counts[2],
        missing=np.array([sum(is_unexplained(time, time) for time in times) for times in differences.missing]),
        has_errors=has_errors,
        unshared=[interval for interval in differences.unshared if is_unexplained(*interval)],
        differs=any(is_unexplained(*interval) for interval in differences.marginal),
        has_fixed_difference=bool(differences.fixed.any()),
        overlaid=differences.overlaid,
        has_other_aspect=_has_other_aspect(sides, overlap),
    )


def _has_other_aspect(sides: list[_Side], overlap: Overlap) -> bool:
    shapes = [box.of(side.thumbnails[0]).shape for side, box in zip(sides, overlap.boxes, strict=True)]
    first, second = (width / height for height, width in shapes)
    return bool(abs(np.log(first / second)) > _SAME_SHAPE)


def _aligned_thumbnails(sides: list[_Side], overlap: Overlap) -> list[Thumbnails]:
    """Return each video's common part, at one size and in one tone."""
    shape = overlap.shape(sides[0].thumbnails[0], sides[1].thumbnails[0], THUMBNAIL_LINES)
    parts = [
        np.array([cut_out(thumbnail, box, shape) for thumbnail in side.thumbnails])
        for side, box in zip(sides, overlap.inner_boxes, strict=True)
    ]
    # The tones are matched on like frames of the same times, so that neither another rate nor another shot counts.
    times = np.linspace(max(side.times[0] for side in sides), min(side.times[-1] for side in sides), 24)
    shown = [(np.searchsorted(side.times, times + 0.01) - 1).clip(0) for side in sides]
    first, second = parts[0][shown[0]], parts[1][shown[1]]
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
    """Return what a video holds beside its main picture and its sound."""
    if piece.codec in animation.CODECS:
        return Extras()
    with open_video(file) as (container, stream):
        contents = {f"subtitle track {number}" for number, _ in enumerate(container.streams.subtitles, 1)}
        if any(other is not stream and other.frames > 1 for other in container.streams.video):
            contents.add("a second picture track")
    if piece.timecode:
        contents.add(f"the timecode {piece.timecode}")
    formats = set()
    if timed := next(iter(PieceReader(file, piece)), None):
        pixels = timed.frame.format
        if timed.frame.color_trc in HDR:
            contents.add("HDR")
        if timed.frame.interlaced_frame:
            formats.add(INTERLACED)
        if pixels.components[0].bits > 8:
            formats.add("deep colour")
        if pixels.is_rgb or pixels.chroma_height(2) == 2:
            formats.add("colour on every line")
        if has_alpha(timed.frame) and not pixels.has_palette:
            formats.add("transparency")
    return Extras(frozenset(contents), frozenset(formats))
