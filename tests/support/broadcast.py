"""Videos with timecodes, shapes and sound tracks, made and read by FFmpeg's programs; and reading an EDL."""

import json
import subprocess
from collections import defaultdict
from itertools import chain
from pathlib import Path

import av
import numpy as np
import pyarrow.parquet as pq

from tests.support.films import shot, write_video

LENGTHS = (24, 26)  # of the two shots, in frames


def two_shots(path, rate=25, seed=0):
    """An H.264 film of 96x64 with a key frame at its cut."""
    pictures = chain.from_iterable(shot(seed + number, length, 96, 64, 1) for number, length in enumerate(LENGTHS))
    return write_video(path, pictures, rate=rate, options={"x264-params": f"keyint={LENGTHS[0]}:scenecut=0"})


def ffmpeg(*arguments):
    """Run it, and return the output file, which is the last argument."""
    subprocess.run(["ffmpeg", "-v", "error", "-threads", "1", *map(str, arguments)], check=True)
    return arguments[-1]


def ffprobe(path):
    """The picture stream's fields, with the container's tags among its own."""
    command = ["ffprobe", "-v", "error", "-of", "json", "-show_format", "-show_streams", "-select_streams", "v", path]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return report["format"].get("tags", {}) | report["streams"][0].get("tags", {}) | report["streams"][0]


def clips_by_source(folder):
    """The paths of an export's clips in order, by the names of their sources' files."""
    clips = defaultdict(list)
    for row in pq.read_table(folder / "manifest.parquet").sort_by("start").to_pylist():
        clips[Path(row["source"]).name].append(folder / row["file"])
    return clips


def tones_of(path):
    """The loudest pitch of each channel of each sound track, to the nearest 20 Hz, or 0 for silence."""

    def pitch(samples, rate):
        spectrum = np.abs(np.fft.rfft(samples))
        return 20 * round(spectrum.argmax() * rate / len(samples) / 20) if samples.std() > 0.01 else 0

    with av.open(str(path)) as container:
        frames = defaultdict(list)
        for packet in container.demux(container.streams.audio):
            frames[packet.stream.index] += (frame.to_ndarray() for frame in packet.decode())
        return [
            [pitch(channel, stream.rate) for channel in np.hstack(frames[stream.index])]
            for stream in container.streams.audio
        ]


def events_of(text):
    """The four timecodes of each of an EDL's events."""
    return [line.split()[4:] for line in text.splitlines() if line[:1].isdigit()]
