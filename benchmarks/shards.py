"""Tar shards of real footage: their sizes, their cost beside MP4 files, and what WebDataset and Ray Data read."""

import io
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache, partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset

from benchmarks.common import WORKER_OPTIONS, data, parser_of, scratch, sized, table
from benchmarks.cutting import timed
from benchmarks.shots import flobject, stored
from flobject_scale import open_store
from flobject_scale.api import clips as clips_api
from flobject_scale.cluster.session import session
from flobject_scale.media.pieces import ClipFacts
from flobject_scale.media.video.container import LENIENT_TAGS
from flobject_scale.media.video.handle import Video
from flobject_scale.shots.table import stored_shots

WIDTH, HEIGHT, FPS, WINDOW = 256, 144, 10, 2
OPTIONS = [f"--window={WINDOW}", f"--size={WIDTH}x{HEIGHT}", f"--fps={FPS}", *WORKER_OPTIONS]
SHARD_MB = sized(1, 0.2)
THUMBNAIL = (64, 36)
OFFSETS = sorted(range(-4, 5), key=abs)  # in frames of the source
MOCKED_CLIPS = sized(100_000, 200)


def footage(folder, store):
    """Each export is a cold command."""
    export = partial(flobject, "export", "clips", "--store", store, *OPTIONS)
    as_shards = ["--out", folder / "shards", "--format=webdataset"]
    runs = {
        "MP4 files": ["--out", folder / "files"],
        "shards": [*as_shards, f"--shard-size={2 * SHARD_MB}"],
        "the same again": [*as_shards, f"--shard-size={2 * SHARD_MB}"],
        "another --shard-size": [*as_shards, f"--shard-size={SHARD_MB}"],
    }
    table(["export", "seconds", "CPU seconds"], [(name, *timed(export, *words)) for name, words in runs.items()])

    paths = sorted(map(str, (folder / "shards").glob("*.tar")))
    rows = {row["file"]: row for row in pq.read_table(folder / "shards/manifest.parquet").to_pylist()}
    clip_kb = [row["size"] // 1000 for row in rows.values()]
    shard_mb = [Path(path).stat().st_size / 1e6 for path in paths]
    sources = [{row["source"] for row in rows.values() if path.endswith(row["shard"])} for path in paths]
    print(f"\n{len(rows)} clips of {min(clip_kb)} to {max(clip_kb)} kB, from {len(set().union(*sources))} sources")
    full = shard_mb[:-1] or shard_mb
    print(f"{len(paths)} shards: {min(full):.3f} to {max(full):.3f} MB, and a last one of {shard_mb[-1]:.3f}")
    print(f"sources in each: {[len(names) for names in sources]}")

    readers = {"webdataset": read_by_webdataset} | ({"Ray Data": read_by_ray_data} if find_spec("pandas") else {})
    shots = stored_shots(open_store(store).reader.catalogue()).to_pylist()
    results = []
    for name, read in readers.items():
        samples = sorted(read(paths), key=lambda sample: sample["__key__"])
        checks = [checked(sample["mp4"], rows[f"{sample['__key__']}.mp4"], shots) for sample in samples]
        same_rows = sum(sample["json"] == rows[f"{sample['__key__']}.mp4"] for sample in samples)
        results.append((name, len(samples), same_rows, *np.sum(checks, axis=0)))
    table(["reader", "clips", "JSON is the row", "stated shape", "within a frame", "exact"], results)


def read_by_webdataset(paths):
    return list(webdataset.WebDataset(paths, shardshuffle=False).decode(only="json", partial=True))


def read_by_ray_data(paths):
    with session(None, 1):
        import ray

        return ray.data.read_webdataset(paths).take_all()


@lru_cache(maxsize=1)
def source_frames(path):
    """The time and grey picture of every frame, by PyAV alone, and the aspect ratio that a player shows."""
    with av.open(path, **LENIENT_TAGS) as container:
        stream = container.streams.video[0]
        frames = [
            (frame.time, frame.to_ndarray(format="gray", width=320, height=240)) for frame in container.decode(stream)
        ]
        times = np.sort([time for time, _ in frames]) - (container.start_time or 0) / av.time_base
        shape = stream.codec_context.width / stream.codec_context.height * float(stream.sample_aspect_ratio or 1)
        return times, [picture for _, picture in frames], shape


def thumbnail(picture, crop=(0, 0, 1, 1), shape=WIDTH / HEIGHT):
    """The middle of a box of a picture, in the clips' shape."""
    corners = np.reshape(crop, (2, 2))
    sides = corners[1] - corners[0]
    excess = shape * sides[0] / sides[1] / (WIDTH / HEIGHT)
    sides = sides * (min(1 / excess, 1), min(excess, 1))
    box = corners.mean(axis=0) + np.outer([-0.5, 0.5], sides)
    first, last = np.round(box * picture.shape[::-1]).astype(int)
    small = cv2.resize(picture[first[1] : last[1], first[0] : last[0]], THUMBNAIL, interpolation=cv2.INTER_AREA)
    return small - small.mean()


def checked(video, row, shots):
    """Whether a clip has the stated shape, and whether it fits its source best within a frame, and exactly."""
    with av.open(io.BytesIO(video)) as container:
        lumas = np.array([frame.to_ndarray(format="gray") for frame in container.decode(video=0)])
    times, pictures, shape = source_frames(row["source"])
    middle = (row["start"] + row["end"]) / 2
    [crop] = [s["crop"] for s in shots if s["source_id"] == row["source_id"] and s["start"] <= middle < s["end"]]
    shown = np.searchsorted(times, row["start"] + np.arange(len(lumas)) / FPS + 1e-3) - 1
    ours = np.array(list(map(thumbnail, lumas)))
    errors = []
    for offset in OFFSETS:
        theirs = [thumbnail(pictures[number], crop, shape) for number in (shown + offset).clip(0, len(times) - 1)]
        errors.append(np.abs(ours - theirs).mean())
    best = OFFSETS[np.argmin(errors)]
    return lumas.shape == (WINDOW * FPS, HEIGHT, WIDTH), abs(best) <= 1, best == 0


def mocked_export(store, out, format):
    """The CPU seconds of an export whose clips are 2 kB of zeros, and this process's most memory in GB."""
    funnel_of = clips_api.funnel_of

    def many_clips(*arguments):
        """The windows, again and again, each time a millisecond later."""
        funnel = funnel_of(*arguments)
        rounds, rows = np.divmod(np.arange(MOCKED_CLIPS), len(funnel.clips))
        clips = funnel.clips.take(rows)
        for name in ("start", "end"):
            clips = clips.drop_columns(name).append_column(name, pa.array(clips[name].to_numpy() + rounds / 1000))
        funnel.replace("repeated", clips)
        return funnel

    def write_clips(_video, clips, _settings):
        for clip in clips:
            Path(clip.path).write_bytes(bytes(2000))
        return [ClipFacts(WINDOW * FPS, WIDTH, HEIGHT, has_sound=False)] * len(clips)

    started = time.process_time()
    with (
        mock.patch.object(clips_api, "funnel_of", many_clips),
        mock.patch.object(Video, "write_clips", write_clips),
        mock.patch("os.fsync"),
    ):
        done = open_store(store, workers=0, quiet=True).export_clips(out, window=WINDOW, format=format)
    assert done.written + done.kept == MOCKED_CLIPS, done
    return done.written, time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def driver(folder, store):
    rows = []
    for format in ("mp4", "mp4", "webdataset", "webdataset"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
            rows.append((format, *process.submit(mocked_export, store, folder / format, format).result()))
    table([f"{MOCKED_CLIPS:,} clips", "written", "CPU seconds", "GB"], rows)


def main():
    parts = {"driver": driver, "footage": footage}
    parser = parser_of(__doc__, parts)
    parser.add_argument("--store", help="a store of videos, in place of a new one")
    arguments = parser.parse_args()
    with scratch() as folder:
        videos = [*data("msvd/videos").iterdir(), *data("clips/movies").glob("b*.mp4")]
        store = arguments.store or stored(folder, sorted(videos)[: sized(None, 1)])
        for part in arguments.parts:
            parts[part](folder, store)


if __name__ == "__main__":
    main()
