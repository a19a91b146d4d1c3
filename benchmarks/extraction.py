"""Extraction's CPU time against bare decoding, and a worker's memory on a film and on one ten times as long."""

import argparse
import subprocess
import time
from contextlib import suppress

import av
import psutil

from benchmarks.common import FLOBJECT, cpu_seconds, data, scratch, table
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread
from tests.support.films import remux

DASHCAM, BUNNY = "clips/traffic/udacity-test_video.mp4", "clips/movies/bigbuckbunny.mp4"


def looped(clip, seconds, folder):
    with av.open(str(clip)) as container:
        track = container.streams.video[0]
        loops = round(seconds / (track.duration * track.time_base))
    return remux(clip, folder / f"{seconds}-{clip.name}", loops)


def decode_only(path):
    with av.open(str(path)) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for _ in container.decode(video=0):
            pass


def family_cpu_seconds():
    """Of this process and its decoder."""
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:2]) for process in (me, *me.children()))


def speed(folder, seconds):
    open_store(folder / "warm-up", workers=0, quiet=True).extract(data(DASHCAM))
    for clip in (DASHCAM, BUNNY):
        film = looped(data(clip), seconds, folder)
        store = open_store(folder / f"store-{film.stem}", workers=0, quiet=True)
        bare = cpu_seconds(lambda: decode_only(film))  # noqa: B023
        started = family_cpu_seconds()
        store.extract(film)
        spent, frames = family_cpu_seconds() - started, store.status().frames
        yield data(clip).name, bare, spent, spent / bare, 1000 * spent / frames, 1000 * (spent - bare) / frames


def worker_peak(film, store):
    """The most resident memory, in MB, of the one Ray actor and its decoder together."""
    command = psutil.Popen([FLOBJECT, "extract", film, "--store", store, "--workers", "1"], stdout=subprocess.DEVNULL)
    peak, watched = 0, []
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            if len(watched) < 2:
                workers = [child for child in command.children(recursive=True) if "_Worker" in child.name()]
                watched = [process for worker in workers for process in (worker, *worker.children())]
            peak = max(peak, sum(process.memory_info().rss for process in watched))
        time.sleep(0.05 if len(watched) == 2 else 0.5)
    assert command.returncode == 0
    return round(peak / 1e6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["speed", "memory"])
    parser.add_argument("--seconds", type=int, default=600)
    options = parser.parse_args()
    with scratch() as folder, one_thread():
        if options.what == "speed":
            header = ["film", "decoding, s", "extraction, s", "ratio", "ms a sampled frame", "of which not decoding"]
            table(header, speed(folder, options.seconds))
        else:
            films = {
                length: looped(data(DASHCAM), length, folder) for length in (options.seconds, 10 * options.seconds)
            }
            table(
                ["film, s", "peak MB"], ((length, worker_peak(films[length], folder / str(length))) for length in films)
            )


if __name__ == "__main__":
    main()
