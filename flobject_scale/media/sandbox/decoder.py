"""Decoding in a child process, so that a crash or a hang is pinned on one input and costs nothing else.

The child opens no input and no connection: it asks for ranges of bytes. So a fault of the storage is raised here, in
the parent, and is never taken for a bad video.
"""

import atexit
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from typing import Any, Literal, NamedTuple

import numpy as np

from flobject_scale.errors import BadInputError, FlobjectError, UnavailableError
from flobject_scale.files.storage import Blocks, Info
from flobject_scale.media.comparison.alignment import FileAlignment, TimeMap
from flobject_scale.media.comparison.measures import Extras, Interval, MomentMeasures, Overview, SpanMeasures
from flobject_scale.media.pieces import Clip, ClipFacts, Extracted, Piece
from flobject_scale.settings import Access, Clips, Extract

_START_SECONDS = 300
_NO_START = "the decoder process does not start; check the installation on this machine, and any limit on memory"
# Collecting garbage would take a fifth of the time that its libraries load for. Its `main` turns that on again.
_PROGRAM = "import gc; gc.disable(); from flobject_scale.media.sandbox.decoder_process import main; main()"
_NEED_KERNELS = ("piece", "still")
# Not SIGABRT: that is also how libraries end when an allocation fails.
_CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
# Frames then lie in huge pages that are used again, which makes decoding a few percent faster.
_ALLOCATOR = {
    "GLIBC_TUNABLES": f"glibc.malloc.hugetlb=1:glibc.malloc.mmap_threshold={2**22}:glibc.malloc.trim_threshold={2**24}"
}


class Readable(NamedTuple):
    """A file of a known size. `read(start, stop)` returns a range of its bytes."""

    size: int
    read: Callable[[int, int], bytes]

    @classmethod
    def of(cls, data: bytes) -> "Readable":
        """Wrap bytes that are in memory."""
        return cls(len(data), lambda start, stop: data[start:stop])

    @classmethod
    def from_storage(cls, file: Info, access: Access) -> "Readable":
        """Wrap a file on disk or in a bucket."""
        return cls(file.size, Blocks(file, access).read)


class _DiedError(Exception):
    """The child crashed, hung or did not start. Its argument is the error to raise if that happens twice."""


class Decoder:
    """The parent's handle on one child process, which starts at the first job and is replaced if it dies.

    A job has hung once the child gives no sign of life for `stall_seconds`.
    """

    def __init__(self, stall_seconds: float) -> None:
        self._stall_seconds = stall_seconds
        self._is_ready = False  # whether the child has said so
        self._has_kernels = False  # whether the child has loaded numba's
        self._lock = threading.Lock()  # threads that share a store share this too
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def start_for_clips(self, *, are_sized: bool) -> None:
        """Start the child now, so that it loads its libraries while this process plans. Each takes most of a second."""
        with self._lock:
            if not self._child:
                self._start(*["--resampler"] if are_sized else [])

    def survey(self, video: Readable) -> list[Piece]:
        """Return a video's pieces, without decoding it."""
        return self._ask("survey", [video])

    def piece(self, video: Readable, piece: Piece, settings: Extract) -> Extracted:
        """Extract the rows of one piece."""
        return self._ask("piece", [video], piece, settings)

    def still(self, images: Sequence[Readable], settings: Extract) -> Extracted:
        """Extract the row of one image, or of a pair."""
        return self._ask("still", images, settings)

    def decode_span(
        self,
        output: Literal["frame", "frame times", "excerpt", "proxy", "footage", "timeline", "pictures"],
        video: Readable,
        piece: Piece,
        span: tuple[float, float],
        *options: Any,
    ) -> Any:
        """Decode a span that starts in that piece. `Video` has a method for each kind of output."""
        return self._ask(output, [video], piece, span, *options)

    def clips(
        self, video: Readable, pieces: Sequence[Piece], clips: Sequence[Clip], settings: Clips
    ) -> list[ClipFacts | str]:
        """Do the work of `Video.write_clips`."""
        return self._ask("clips", [video], pieces, clips, settings)

    def compare_stills(self, images: Sequence[Readable], view: np.ndarray) -> tuple[MomentMeasures, list[Extras]]:
        """Measure how two images differ, and list each one's extras."""
        return self._ask("compare stills", images, view)

    def overview(self, videos: Sequence[Readable], pieces: Sequence[Sequence[Piece]], clock: TimeMap) -> Overview:
        """Do the work of `Video.overview`."""
        return self._ask("overview", videos, pieces, clock)

    def compare_span(
        self, videos: Sequence[Readable], pieces: Sequence[Sequence[Piece]], alignment: FileAlignment, span: Interval
    ) -> SpanMeasures:
        """Do the work of `Video.compare_span`."""
        return self._ask("compare span", videos, pieces, alignment, span)

    def close(self) -> None:
        """End the child. The next job starts another."""
        if self._child:
            process, connection = self._child
            self._child = None
            process.kill()
            process.communicate()
            connection.close()

    def _ask(self, job: str, files: Sequence[Readable], *arguments: Any) -> Any:
        """Have the child do a job, and return the result. If the child dies, a new one tries once more."""
        if not all(file.size for file in files):
            raise BadInputError("the file is empty")
        deaths: list[FlobjectError] = []
        while len(deaths) < 2:
            try:
                with self._lock:
                    return self._run(job, files, arguments)
            except _DiedError as died:
                deaths.append(died.args[0])
        # The input is blamed only if both deaths were crashes or hangs. Any other, such as being killed, is raised.
        raise next((death for death in deaths if not isinstance(death, BadInputError)), deaths[-1])

    def _run(self, job: str, files: Sequence[Readable], arguments: tuple[Any, ...]) -> Any:
        """Try a job once. Return its result, or raise its error, or `_DiedError`."""
        process, connection = self._child or self._start()
        try:
            if not self._is_ready:
                self._wait_until_ready(connection)
            if job in _NEED_KERNELS and not self._has_kernels:
                self._load_kernels(connection)
            connection.send((job, [file.size for file in files], arguments))
            outcome, result = self._serve_reads(connection, files)
        except (EOFError, ConnectionError):
            status = process.wait()
            self.close()
            raise _DiedError(_error_for_exit(status)) from None
        except BaseException:
            self.close()  # it is in the middle of a job
            raise
        if outcome == "failed":
            if isinstance(result, UnavailableError):
                self.close()  # a library that failed so may be in any state
            raise result
        return result

    def _load_kernels(self, connection: Connection) -> None:
        """Have the child compile or load its kernels, which may take longer than a job is allowed to stall."""
        connection.send(("kernels", [], ()))
        self._has_kernels = connection.poll(_START_SECONDS) and connection.recv()[0] == "done"
        if not self._has_kernels:
            raise _DiedError(FlobjectError(_NO_START))

    def _serve_reads(self, connection: Connection, files: Sequence[Readable]) -> tuple[str, Any]:
        """Answer the child's requests for bytes until its job ends. Return ("done", result) or ("failed", error)."""
        while True:
            # Poll once more after a timeout, in case the whole machine was suspended, and the child has not hung.
            if not (connection.poll(self._stall_seconds) or connection.poll(1)):
                # The user sees this message only if the second attempt fails too.
                raise _DiedError(BadInputError(f"the decoder hung for {self._stall_seconds:g} s, twice"))
            kind, *message = connection.recv()
            if kind == "read":
                number, start, stop = message
                connection.send_bytes(files[number].read(start, stop))
            elif kind != "alive":
                return kind, message[0]

    def _start(self, *options: str) -> tuple[subprocess.Popen[bytes], Connection]:
        """Start a child, and do not wait for it."""
        parent_end, child_end = Pipe()
        with child_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, str(child_end.fileno()), *options],
                stdin=subprocess.PIPE,  # it closes when this process dies, which ends the child
                pass_fds=[child_end.fileno()],
                env=_ALLOCATOR | os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._child = process, parent_end
        self._is_ready = False
        self._has_kernels = False
        return self._child

    def _wait_until_ready(self, connection: Connection) -> None:
        """Wait for a new child to say that it is ready."""
        with suppress(EOFError):
            self._is_ready = connection.poll(_START_SECONDS) and bool(connection.recv())
        if not self._is_ready:
            raise _DiedError(FlobjectError(_NO_START))


def _error_for_exit(status: int) -> FlobjectError:
    """Return the error for a child that ended with that exit status. Only a crash is blamed on the input."""
    if -status in _CRASHES:
        return BadInputError(f"the decoder crashed twice ({signal.Signals(-status).name})")
    return UnavailableError("the decoder was killed or aborted, perhaps for want of memory")


def shared_decoder(stall_seconds: float) -> Decoder:
    """Return this process's one decoder. A forked process gets its own, and leaves its parent's alone."""
    return _decoder_of(os.getpid(), stall_seconds)


@cache
def _decoder_of(process_id: int, stall_seconds: float) -> Decoder:
    """Make the decoder of one process, and close it when that process, and not a fork of it, exits."""
    decoder = Decoder(stall_seconds)

    @atexit.register
    def close() -> None:
        if os.getpid() == process_id:
            decoder.close()

    return decoder
