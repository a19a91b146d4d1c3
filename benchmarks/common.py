"""What the benchmarks share. Run one as `python -m benchmarks.NAME`, with FLOBJECT_DATA naming the data's folder."""

import argparse
import hashlib
import os
import sys
import tempfile
import time
from contextlib import contextmanager, nullcontext
from itertools import pairwise
from pathlib import Path
from unittest import mock

import av
import numpy as np

from flobject_scale.media.video.container import LENIENT_TAGS

FLOBJECT = str(Path(sys.executable).with_name("flobject"))
FEATURE_SETS = ("classic", "learned")


def sized(full, tiny):
    """The first value, or the second in the tiny runs of `python -m benchmarks`."""
    return tiny if os.environ.get("FLOBJECT_TINY") else full


# For work in which Ray is not the point.
WORKERS, WORKER_OPTIONS = sized(None, 0), sized([], ["--workers=0"])


def parser_of(description, parts):
    """A parser whose `parts` are those named, or else all."""

    def part(name):
        if name not in parts:
            raise argparse.ArgumentTypeError(f"choose from {', '.join(parts)}")
        return name

    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", type=part, default=list(parts), help=f"any of {', '.join(parts)}")
    return parser


def data(name):
    if "FLOBJECT_DATA" not in os.environ:
        sys.exit("set FLOBJECT_DATA to the folder of the data sets; docs/benchmarks.md lists them")
    return Path(os.environ["FLOBJECT_DATA"], name).resolve()


def clips():
    return sorted(data("clips").glob("*/*"))


def camvid_pairs(folder):
    """A list of the neighbouring frames in CamVid's val, the one part of it that is dense enough for flow."""
    frames = sorted(data("camvid/val").iterdir())
    (folder / "pairs.csv").write_text("image,next_image\n" + "".join(f"{a},{b}\n" for a, b in pairwise(frames)))
    return folder / "pairs.csv"


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder).resolve()


def decoded(path, **conversion):
    """Every frame of the first video track, as RGB."""
    with av.open(str(path), **LENIENT_TAGS) as container:
        for frame in container.decode(video=0):
            yield frame.to_ndarray(format="rgb24", **conversion)


def cpu_seconds(function, repeats=1):
    """The least of several runs."""
    times = []
    for _ in range(sized(repeats, 1)):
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


@contextmanager
def remember_tokens(folder, unless=False):
    """For benchmarks of quality, which show the model the same pictures again and again in this process."""
    from flobject_scale.encoders.models.dinov2 import Dinov2
    from flobject_scale.vision.tokens import Tokens

    compute = Dinov2.tokens
    folder.mkdir(exist_ok=True)

    def remembered(model, picture, most):
        path = folder / f"{hashlib.sha256(picture.tobytes()).hexdigest()}-{most}.npz"
        if not path.exists():
            np.savez(path, **compute(model, [picture], most)[0]._asdict())
        return Tokens(**np.load(path))

    def tokens(model, pictures, most=0):
        return [remembered(model, picture, most) for picture in pictures]

    def scenes(model, pictures, most=0):
        return [remembered(model, picture, most).scene() for picture in pictures]

    with nullcontext() if unless else mock.patch.multiple(Dinov2, tokens=tokens, scenes=scenes):
        yield
