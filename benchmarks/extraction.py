"""Extraction against bare decoding and a plain script; a worker's memory; two workers against one; and gist."""

import subprocess
import time
from contextlib import suppress
from functools import partial

import av
import cv2
import numpy as np
import psutil
from scipy.spatial.distance import cdist

from benchmarks.common import FLOBJECT, cpu_seconds, data, decoded, parser_of, scratch, sized, table
from benchmarks.retrieval import category, lmo
from flobject_scale import open_store, pipeline
from flobject_scale.cluster.pool import one_thread
from flobject_scale.upkeep.opening import working
from flobject_scale.vision.gist import gist, scene_vectors
from flobject_scale.vision.hog import hog
from tests.support.films import remux, write_video
from tests.vision.test_gist import plain_gist

DASHCAM, BUNNY = "clips/traffic/udacity-test_video.mp4", "clips/movies/bigbuckbunny.mp4"
PLAIN_SECONDS = sized(30, 1)


def looped(clip, seconds, folder):
    with av.open(str(clip)) as container:
        track = container.streams.video[0]
        loops = max(round(seconds / (track.duration * track.time_base)), 1)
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


def at_1080p(clip, folder):
    """At the same bits a pixel, and with the same kinds of frames."""
    options = {"preset": sized("fast", "ultrafast"), "crf": "-1", "bf": "0", "g": "30"}
    frames = (cv2.resize(frame, (1920, 1080), interpolation=cv2.INTER_CUBIC) for frame in decoded(clip))
    with av.open(str(clip)) as container:
        bit_rate = round(container.streams.video[0].bit_rate * 2.25)
    return write_video(folder / f"1080p-{clip.name}", frames, options=options, bit_rate=bit_rate)


def plain_script(path, centres):
    """Cuts by histogram and, once a second, a JPEG, flow, camera motion, HOG words and gist, in the obvious way."""
    video, flow = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, 1]), cv2.DISOpticalFlow.create(2)
    rate, before, last, wait = round(video.get(cv2.CAP_PROP_FPS)), None, None, 0
    while (frame := video.read()[1]) is not None:
        small = cv2.resize(frame, (455, 256), interpolation=cv2.INTER_AREA)
        grey = cv2.cvtColor(small, cv2.COLOR_BGR2GRAY)
        histogram = cv2.calcHist([grey], [0], None, [64], [0, 256])
        if before is not None:
            field = cv2.resize(flow.calc(before, grey, None), (56, 32), interpolation=cv2.INTER_AREA).reshape(-1, 2)
            points = 8 * np.indices((32, 56), np.float32)[::-1].reshape(2, -1).T
            cv2.findHomography(points, points + field, cv2.RANSAC, 0.5)
        before, wait = (
            None,
            0 if last is None or cv2.compareHist(last, histogram, cv2.HISTCMP_CORREL) < 0.7 else wait - 1,
        )
        if wait <= 0:
            cv2.imencode(".jpg", small)
            (hog(grey).reshape(-1, 144) @ centres.T - np.square(centres).sum(axis=1) / 2).argmax(axis=1)
            plain_gist(small)
            before, wait = grey, rate
        last = histogram


def speed(folder, seconds):
    open_store(folder / "warm-up", workers=0, quiet=True).extract(data(DASHCAM))
    centres = np.random.default_rng(0).random((1000, 144), np.float32)
    for clip, length in (
        (data(DASHCAM), seconds),
        (at_1080p(data(DASHCAM), folder), seconds // 2),
        (data(BUNNY), seconds // 2),
    ):
        film, sample = looped(clip, length, folder), looped(clip, PLAIN_SECONDS, folder)
        store = open_store(folder / f"store-{film.stem}", workers=0, quiet=True)
        bare = cpu_seconds(partial(decode_only, film))
        started = family_cpu_seconds()
        store.extract(film)
        spent, frames = family_cpu_seconds() - started, store.status().frames
        plain = PLAIN_SECONDS / cpu_seconds(partial(plain_script, sample, centres))
        yield clip.name, spent / bare, 1000 * spent / frames, 1000 * (spent - bare) / frames, length / spent, plain


def two_workers(folder, seconds):
    """From the moment that the workers are ready, as starting Ray takes the same few seconds for any amount of work."""
    films = sized(8, 2)
    for number in range(films):
        looped(data(DASHCAM), seconds // films, folder).rename(folder / f"{number}.mp4")
    times = []
    for workers in (1, 2):
        store = open_store(folder / f".{workers}", quiet=True)
        with working(store.folder, {}, store.progress, workers=workers) as work:
            assert work.pool.size == workers
            started = time.perf_counter()
            pipeline.extract(work, [str(folder)])
            times.append(time.perf_counter() - started)
        yield workers, times[-1], times[0] / times[-1]


def gists():
    pictures = {
        split: [cv2.imread(str(path), cv2.IMREAD_COLOR_RGB) for path in lmo(split)] for split in ("train", "test")
    }
    same = np.equal.outer(*([category(path) for path in lmo(split)] for split in ("test", "train")))
    for function in (gist, plain_gist):
        started = time.process_time()
        known, asked = (scene_vectors(np.array([function(each) for each in pictures[split]])) for split in pictures)
        milliseconds = 1000 * (time.process_time() - started) / (len(known) + len(asked))
        yield (
            function.__name__,
            milliseconds,
            float(np.take_along_axis(same, cdist(asked, known).argsort()[:, :10], 1).mean()),
        )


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


def memory(folder, seconds):
    for length in sized((seconds, 10 * seconds), [seconds]):
        yield length, worker_peak(looped(data(DASHCAM), length, folder), folder / str(length))


def main():
    parts = {
        "speed": (
            ["film", "times decoding", "ms a sampled frame", "not decoding", "video s a core s", "plain script"],
            speed,
        ),
        "memory": (["film, s", "peak MB"], memory),
        "workers": (["workers", "seconds", "speed-up"], two_workers),
        "gist": (["version", "ms", "category precision at 10"], lambda folder, seconds: gists()),
    }
    parser = parser_of(__doc__, parts)
    parser.add_argument("--seconds", type=int, default=sized(600, 4))
    options = parser.parse_args()
    for header, measure in map(parts.get, options.parts):
        with scratch() as folder, one_thread():
            table(header, measure(folder, options.seconds))


if __name__ == "__main__":
    main()
