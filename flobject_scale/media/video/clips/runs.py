"""Dividing a source's clips into runs, each of which is decoded in one pass."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

import av

from flobject_scale.media.pieces import Clip, Piece
from flobject_scale.media.video import animation
from flobject_scale.media.video.container import open_video
from flobject_scale.media.video.track import Track
from flobject_scale.settings import Clips

_MOST_KEPT_BYTES = 96 * 2**20  # of frames that wait for an overlapping clip
_LONGEST_GAP_SECONDS = 3  # that is decoded between two clips, if the file does not tell where its key frames are
_NEAR_SECONDS = 0.25  # decoding so much twice costs no more than a new pass does anyway


def decoding_runs(
    open_file: Callable[[], IO[bytes]], piece: Piece, clips: Sequence[Clip], settings: Clips
) -> list[list[Clip]]:
    """Divide clips, which are in order of their starts, wherever a new pass would decode less or hold less."""
    if len(clips) < 2:
        return [[clip] for clip in clips]
    size = settings.dimensions
    bytes_a_second = piece.rate * (math.prod(size) * 3 // 2 if size else piece.frame_bytes or _MOST_KEPT_BYTES)
    runs: list[list[Clip]] = []
    reached = -math.inf  # by the present run
    for clip, entry in zip(clips, _entry_times(open_file(), piece, clips), strict=True):
        can_join = (
            entry < reached - _NEAR_SECONDS
            and (reached - clip.start) * bytes_a_second <= _MOST_KEPT_BYTES
            and (not size or clip.crop == runs[-1][-1].crop)
        )
        if can_join:
            runs[-1].append(clip)
            reached = max(reached, clip.end)
        else:
            runs.append([clip])
            reached = clip.end
    return runs


def _entry_times(file: IO[bytes], piece: Piece, clips: Sequence[Clip]) -> list[float]:
    """Return about where a pass would start decoding for each clip: at the key frame before it, if an index tells."""
    if piece.codec in animation.CODECS:
        return [-1.0] * len(clips)
    guesses = [clip.start - _LONGEST_GAP_SECONDS for clip in clips]
    with open_video(file) as (container, stream), suppress(av.FFmpegError):
        track = Track(container, stream)
        if not (track.is_stream or piece.jumps):
            container.seek(track.origin, stream=stream)  # Matroska loads its index at the first seek
            index = stream.index_entries
            numbers = [index.search_timestamp(track.origin + round(clip.start / track.tick)) for clip in clips]
            if len(index) > 1:
                return [track.seconds(index[number].timestamp) if number >= 0 else 0.0 for number in numbers]
    return guesses
