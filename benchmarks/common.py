"""What the benchmarks share. Run one as `python -m benchmarks.NAME`, with FLOBJECT_DATA naming the data's folder."""

import os
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import av

FLOBJECT = str(Path(sys.executable).with_name("flobject"))


def data(name):
    if "FLOBJECT_DATA" not in os.environ:
        sys.exit("set FLOBJECT_DATA to the folder of the data sets; docs/benchmarks.md lists them")
    return Path(os.environ["FLOBJECT_DATA"], name).resolve()


def clips():
    return sorted(data("clips").glob("*/*"))


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


def decoded(path, **conversion):
    """Every frame of the first video track, as RGB."""
    with av.open(str(path), metadata_errors="replace") as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24", **conversion)


def cpu_seconds(function, repeats=1):
    """The least of several runs."""
    times = []
    for _ in range(repeats):
        started = time.process_time()
        function()
        times.append(time.process_time() - started)
    return min(times)


def table(header, rows):
    print("\n| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print(
            "| " + " | ".join(f"{cell:.3f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
