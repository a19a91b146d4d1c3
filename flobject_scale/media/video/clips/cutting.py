"""Spans of any video as upright H.264 MP4s with their sound, timecode and date.

1. A clip that keeps its source's size and frames is copied, if its packets stand alone (`copying`).
2. The others are divided into runs (`runs`), and each run is decoded once (`decoding`).
3. With a size, the frames that any of its clips needs get that size (`shaping`).
4. Each clip chooses its frames (`timing`), and loses any thin dark lines (`edges`) if it is cropped to its size.
5. It is encoded (`encoding`), and written with its sound (`muxing`).

A clip's bytes do not depend on the other clips, or on the number of cores.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from itertools import chain
from typing import IO

import cv2

from flobject_scale.errors import BadInputError
from flobject_scale.media.memory import require_room
from flobject_scale.media.pieces import Clip, ClipFacts, Piece, piece_at
from flobject_scale.media.video.clips.copying import copy_clip
from flobject_scale.media.video.clips.decoding import (
    ClipTrack,
    Haste,
    TooHastyError,
    pixel_shape_at,
    shown_frames,
    track_of,
)
from flobject_scale.media.video.clips.deinterlacing import deinterlaced
from flobject_scale.media.video.clips.edges import without_dark_edges
from flobject_scale.media.video.clips.encoding import encoded_packets
from flobject_scale.media.video.clips.muxing import nominal_rate, write_mp4
from flobject_scale.media.video.clips.runs import decoding_runs
from flobject_scale.media.video.clips.shaping import Shaper
from flobject_scale.media.video.clips.timing import Demand, SharedFrames, Shown, exact_rate, scheduled
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.settings import Clips
from flobject_scale.vision.picture import Box

# Each run has threads of its own as well, and its memory. Workers make better use of a large machine.
_MOST_RUNS_AT_ONCE = 2
_DECODER_THREADS = 4  # even on two cores, as they then work ahead while a frame is being encoded

Outcome = ClipFacts | str  # or why the clip failed


def write_clips(
    open_file: Callable[[], IO[bytes]],
    pieces: Sequence[Piece],
    clips: Sequence[Clip],
    settings: Clips,
    on_frame: Callable[[], None],
) -> list[Outcome]:
    """Write clips of one video, and return each one's outcome. `open_file` gives a new handle of the video."""
    cores = min(clip.threads for clip in clips) or cv2.getNumberOfCPUs()
    is_shaped = bool(settings.size or settings.fps)  # if not, encoding is nine tenths of the work
    cutter = _Cutter(open_file, pieces, settings, on_frame, _DECODER_THREADS if is_shaped and cores > 1 else 1)
    outcomes: dict[str, Outcome] = {}  # by path
    with ThreadPoolExecutor(min(cores, _MOST_RUNS_AT_ONCE)) as threads:
        if settings.copy_packets and not is_shaped:
            copies = zip(clips, threads.map(cutter.copy, clips), strict=True)
            outcomes = {clip.path: facts for clip, facts in copies if facts}
        left = sorted(clip for clip in clips if clip.path not in outcomes)
        runs = decoding_runs(open_file, pieces[0], left, settings)
        runs.sort(key=lambda run: run[0].start - run[-1].end)  # the longest first, so that the threads end together
        for written in threads.map(cutter.encode, runs):
            outcomes |= written
    return [outcomes[clip.path] for clip in clips]


@dataclass(frozen=True)
class _Cutter:
    """Writes clips of one video. Several threads can use it at once."""

    open_file: Callable[[], IO[bytes]]
    pieces: Sequence[Piece]
    settings: Clips
    on_frame: Callable[[], None]
    decoder_threads: int

    def copy(self, clip: Clip) -> ClipFacts | None:
        """Write a clip from its source's own packets, or return None if that cannot be done."""
        return copy_clip(self.open_file, piece_at(self.pieces, clip.start), clip, self.on_frame)

    def encode(self, run: list[Clip]) -> dict[str, Outcome]:
        """Encode a run's clips, and return their outcomes by path."""
        outcomes: dict[str, Outcome] = {}
        with suppress(TooHastyError):
            outcomes.update(self._encoded(run, is_hasty=True))
        if left := run[len(outcomes) :]:
            outcomes.update(self._encoded(left, is_hasty=False))
        return outcomes

    def _encoded(
        self, run: list[Clip], *, is_hasty: bool, pixel_shape: Fraction | None = None
    ) -> Iterator[tuple[str, Outcome]]:
        """Decode a run once, and yield each clip's path and outcome. `pixel_shape` overrules the first frame's."""
        reader = self._reader(run[0].start, max(clip.end for clip in run))
        demand = Demand(run, reader.piece, self.settings.fps)
        reader.track_of = partial(ClipTrack, haste=Haste(demand, self.decoder_threads) if is_hasty else None)
        reader.starts_with_showing = True
        frames = shown_frames(reader)
        if size := self.settings.dimensions:
            needed = (shown for shown in frames if demand.includes(shown.time, shown.until))
            frames = _shaped(needed, Shaper(Box(*run[0].crop), size, self.settings.fit), reader)
            pixel_shape = Fraction(1)
        shared = SharedFrames(frames)
        for clip, next_start in zip(run, [*(clip.start for clip in run[1:]), math.inf], strict=True):
            try:
                yield clip.path, self._write(clip, shared.during(clip, next_start), reader, pixel_shape)
            except BadInputError as error:
                require_room()  # the input is not to blame if memory is short
                yield clip.path, str(error)

    def _write(self, clip: Clip, frames: Iterator[Shown], reader: PieceReader, pixel_shape: Fraction | None) -> Outcome:
        """Encode one clip from the frames that are shown during it, which come from that reader."""
        fps = self.settings.fps
        first = next(frames, None)  # this opens the reader's track
        if not first:
            return f"it has no frame at {clip.start:.2f} s"
        schedule = scheduled(deinterlaced(chain([first], frames)), clip, reader.piece, fps)
        if self.settings.size and self.settings.fit == "crop":
            schedule = schedule._replace(frames=without_dark_edges(schedule.frames))
        shape = pixel_shape or pixel_shape_at(reader, schedule.start)
        rate = exact_rate(fps) if fps else nominal_rate(reader.piece)
        pictures = partial(encoded_packets, schedule, rate, shape, self.settings)
        sound = self._reader(schedule.start, min(schedule.end, clip.end))
        facts = write_mp4(clip.path, pictures, sound, schedule.end - schedule.start, track_of(reader), fps)
        # An MP4 declares one pixel shape, but a broadcast may switch from 4:3 to 16:9 a few frames after a cut. That
        # shows only in decoding, so the clip is encoded again if its middle turns out to differ from its first frame.
        middle_shape = pixel_shape or pixel_shape_at(reader, (clip.start + clip.end) / 2)
        if middle_shape != shape:
            [(_, outcome)] = self._encoded([clip], is_hasty=False, pixel_shape=middle_shape)
            return outcome
        return facts

    def _reader(self, start: float, end: float) -> PieceReader:
        """Return a reader of a span, with a handle of its own."""
        return PieceReader(self.open_file(), piece_at(self.pieces, start), self.on_frame, span=(start, end))


def _shaped(frames: Iterator[Shown], shaper: Shaper, reader: PieceReader) -> Iterator[Shown]:
    """Yield that reader's frames in the shape."""
    for shown in frames:
        yield shown._replace(frame=shaper.shaped(shown.frame, float(pixel_shape_at(reader, shown.time))))
