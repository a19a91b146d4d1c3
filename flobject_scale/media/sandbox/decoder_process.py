"""The child's side of `decoder`."""

import gc
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing.connection import Connection
from typing import IO, Any, cast

import av
import cv2
import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import RangeFile
from flobject_scale.media import images
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.extraction.rows import row_of, still_render, working_still
from flobject_scale.media.memory import require_room
from flobject_scale.media.pieces import Extracted
from flobject_scale.media.shot_detection.gradual import Timelapse
from flobject_scale.media.shot_detection.mismatch import mismatch
from flobject_scale.media.shot_detection.thumbnails import thumbnail_of
from flobject_scale.media.video import every_frame, spans
from flobject_scale.media.video.clips.cutting import write_clips
from flobject_scale.media.video.clips.resampling import bicubic_taps, resampled
from flobject_scale.media.video.render import Renderer
from flobject_scale.media.video.timeline import PieceReader, survey
from flobject_scale.settings import Extract
from flobject_scale.vision.camera_path import camera_path
from flobject_scale.vision.change import change_between
from flobject_scale.vision.picture import Box

_SECONDS_BETWEEN_SIGNS = 0.25
_SAME_ASPECT = 0.02  # by which the aspect ratios of a pair's images may differ
_OPENCV_OUT_OF_MEMORY = "Insufficient memory|bad_alloc"
_SPAN_JOBS: dict[str, Callable[..., Any]] = {
    "frame": spans.first_frame,
    "frame times": spans.frame_times,
    "excerpt": spans.excerpt,
    "proxy": spans.proxy,
    "footage": spans.footage,
    "timeline": every_frame.timeline,
    "pictures": every_frame.pictures,
}


class _Parent:
    """The worker that started this process, as seen through the pipe."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last_sign = 0.0
        self._lock = threading.Lock()  # a job may have several threads

    def open(self, file: int, size: int) -> IO[bytes]:
        """Return a new handle of the current job's file with that number."""
        return cast(IO[bytes], RangeFile(partial(self._read, file), size))

    def _read(self, file: int, start: int, stop: int) -> bytes:
        """Ask for a range of bytes of the current job's file with that number."""
        with self._lock:
            self._connection.send(("read", file, start, stop))
            try:
                return self._connection.recv_bytes()
            except MemoryError:
                os._exit(1)  # the unread rest of these bytes would be mistaken for the parent's next message

    def show_life(self) -> None:
        """Tell the parent that the job is making progress, a few times a second at most."""
        if time.monotonic() - self._last_sign > _SECONDS_BETWEEN_SIGNS:
            with self._lock:
                self._connection.send(("alive",))
            self._last_sign = time.monotonic()


def _do(parent: _Parent, job: str, sizes: list[int], arguments: tuple[Any, ...]) -> Any:
    """Do one job, and return its result. Its files have those sizes, and are read through the parent."""
    files = [parent.open(number, size) for number, size in enumerate(sizes)]
    if job == "kernels":
        return _load_kernels()
    if job == "survey":
        return survey(files[0], parent.show_life)
    if job == "piece":
        piece, settings = arguments
        return extract_piece(files[0], piece, settings, parent.show_life)
    if job in _SPAN_JOBS:
        piece, span, *options = arguments
        return _SPAN_JOBS[job](PieceReader(files[0], piece, parent.show_life, span=span), *options)
    if job == "clips":  # it reads in several places at once
        pieces, clips, settings = arguments
        return write_clips(partial(parent.open, 0, sizes[0]), pieces, clips, settings, parent.show_life)
    if job in ("overview", "compare span", "compare stills"):
        return _compare(job, files, arguments, parent.show_life)
    # The one job left is "still".
    if max(sizes) > images.MAX_BYTES:
        raise BadInputError(f"it is over the limit of {images.MAX_BYTES:,} bytes for an image")
    return _extract_still(files, *arguments)


def _compare(job: str, files: list[IO[bytes]], arguments: Sequence[Any], on_frame: Callable[[], None]) -> Any:
    """Do one of the jobs that compare two files."""
    # Their libraries take long to load, and most decoders never compare.
    from flobject_scale.media.comparison.pictures import compare_stills
    from flobject_scale.media.comparison.videos import compare_span, overview_of

    if job == "compare stills":
        return compare_stills(files, arguments[0])
    if job == "overview":
        pieces, clock = arguments
        return overview_of(files, pieces, clock, on_frame)
    pieces, alignment, span = arguments
    return compare_span(files, pieces, alignment, span, on_frame)


def _extract_still(files: list[IO[bytes]], settings: Extract) -> Extracted:
    """Make the row of one image, or of a pair. If a pair's second image is unusable, the first is kept as a still."""

    def decoded(file: IO[bytes]) -> np.ndarray:
        return images.decode_image(file.read(), at_least=2 * settings.size)

    first = decoded(files[0])
    picture, view = working_still(first, settings)
    partner = None
    flaw = ""
    if len(files) > 1:
        try:
            second = decoded(files[1])
            aspects_ratio = first.shape[0] * second.shape[1] / (first.shape[1] * second.shape[0])
            if abs(aspects_ratio - 1) > _SAME_ASPECT:
                raise BadInputError("it has another shape")
            partner = view.of(still_render(second))
        except BadInputError as error:
            flaw = f"kept as a still, because its next_image is unusable: {error}"
    return Extracted([row_of(picture, view.box, partner, None, settings)], flaw)


def _blameless(error: Exception) -> UnavailableError:
    """Return an error that skips the input for this run only, for a failure that was not traced to the input."""
    text = " ".join(str(error).split())
    if isinstance(error, MemoryError) or (isinstance(error, cv2.error) and re.search(_OPENCV_OUT_OF_MEMORY, text)):
        return UnavailableError("the decoder ran out of memory; allow it more, or use fewer workers")
    return UnavailableError(f"a fault of this program, not of the file; report it: {type(error).__name__}: {text}")


def _load_kernels() -> None:
    """Put two small frames through every kernel, so that compiling one is never taken for a hang."""
    noise = np.random.default_rng(0).integers(256, size=(2, 144, 96), dtype=np.uint8)  # some kernels need change
    frames = [av.VideoFrame.from_ndarray(planes, "yuv420p") for planes in noise]
    picture, partner = (Renderer().luma(frame, 88, 88) for frame in frames)
    thumbnails = [thumbnail_of(frame) for frame in frames]
    mismatch(*thumbnails)
    timelapse = Timelapse()
    timelapse.add(0, thumbnails[0])
    timelapse.features()
    change_between(picture, partner, least=1)
    camera_path([picture, partner], times=[0, 1])
    row_of(picture[..., None].repeat(3, axis=2), Box(), partner, None, Extract())
    _load_resampler()


def _load_resampler() -> None:
    """Load the kernel that gives clips their size."""
    taps = bicubic_taps(0, 8, 4)
    resampled(np.zeros((8, 8), np.uint8), taps, taps)


def _die_with_parent() -> None:
    """Wait for the parent to close this process's stdin, as it does by dying, and then exit at once."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


def main() -> None:
    """Do the parent's jobs, one at a time, until it hangs up. A job's failure is sent back, and ends nothing."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the driver's business
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    parent = _Parent(connection)
    if "--resampler" in sys.argv:
        _load_resampler()
    gc.freeze()
    gc.enable()
    try:
        connection.send("ready")
        while True:
            request = connection.recv()
            try:
                try:
                    connection.send(("done", _do(parent, *request)))
                except BadInputError:
                    require_room()  # the input is not to blame if memory is short
                    raise
            except FlobjectError as error:
                connection.send(("failed", error))
            except Exception as error:
                connection.send(("failed", _blameless(error)))
    except (EOFError, ConnectionError):
        pass
