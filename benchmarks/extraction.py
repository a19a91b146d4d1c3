"""Extraction against bare decoding and a plain script; key frames; flow; memory; two workers against one; and gist."""

import json
import subprocess
import time
from contextlib import suppress
from functools import partial
from itertools import islice
from unittest import mock

import av
import cv2
import numpy as np
import psutil
from scipy.spatial.distance import cdist

from benchmarks.common import FEATURE_SETS, FLOBJECT, cpu_seconds, data, decoded, parser_of, scratch, sized, table
from benchmarks.retrieval import category, lmo
from flobject_scale import open_store, pipeline
from flobject_scale.cluster.pool import one_thread
from flobject_scale.encoders.batches import Batch
from flobject_scale.encoders.descriptors import scenes_of_each
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.timeline import PieceReader
from flobject_scale.settings import Extract
from flobject_scale.upkeep.opening import working
from flobject_scale.vision.flow import dense_flow, on_grid
from flobject_scale.vision.gist import gist, scene_vectors
from flobject_scale.vision.hog import hog
from flobject_scale.vision.picture import resized, working_size
from flobject_scale.vision.tracking import grid_flow
from tests.support.films import remux, write_video
from tests.vision.test_gist import plain_gist

DASHCAM, BUNNY = "clips/traffic/udacity-test_video.mp4", "clips/movies/bigbuckbunny.mp4"
FILM = sized("clips/movies/big_buck_bunny_0_30.webm", BUNNY)  # 720p, with its own cuts
TEN_SECONDS_APART = "scenecut=0:keyint={}"
PLAIN_SECONDS = sized(30, 1)


def duration_of(clip):
    with av.open(str(clip)) as container:
        track = container.streams.video[0]
        return float(track.duration * track.time_base)


def looped(clip, seconds, folder):
    return remux(clip, folder / f"{seconds}-{clip.name}", max(round(seconds / duration_of(clip)), 1))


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


def as_h264(clip, target, parameters):
    """Encoded by x264 with these parameters, in which {} is the frames in ten seconds."""
    with av.open(str(clip)) as container:
        rate = container.streams.video[0].guessed_rate
        frames = islice(container.decode(video=0), sized(None, 30))
        unmarked = (av.VideoFrame.from_ndarray(frame.to_ndarray(format="yuv420p"), "yuv420p") for frame in frames)
        options = {"preset": "veryfast", "crf": "20", "g": "250", "x264-params": parameters.format(round(10 * rate))}
        return write_video(target, unmarked, rate=rate, options=options, bit_rate=0)


# A looped film repeats its frames, which would otherwise share a pass through the model.
@mock.patch.object(Batch, "scenes", scenes_of_each)
def extraction_seconds(film, folder, features, **settings):
    """The processor time of `extract` into a new store, and the frames that it gives."""
    store = open_store(folder / f"{features}-{film.stem}", features=features, settings=settings, workers=0, quiet=True)
    started = family_cpu_seconds()
    store.extract(film)
    return family_cpu_seconds() - started, store.status().frames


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
            if np.ptp(grey):
                plain_gist(small)
            before, wait = grey, rate
        last = histogram


def speed(folder, options):
    for features in options.features:
        extraction_seconds(data(DASHCAM), folder, features)  # loads the kernels and the model
    centres, seconds = np.random.default_rng(0).random((1000, 144), np.float32), options.seconds
    for clip, length in (
        (data(DASHCAM), seconds),
        (at_1080p(data(DASHCAM), folder), seconds // 2),
        (data(BUNNY), seconds // 2),
        (as_h264(data(FILM), folder / "film-without-b.mp4", "bframes=0"), seconds // 2),
        (as_h264(data(FILM), folder / "film-with-b.mp4", "bframes=3"), seconds // 2),
        (as_h264(data(DASHCAM), folder / "dashcam-with-b.mp4", "bframes=3"), seconds // 2),
    ):
        film, sample = looped(clip, length, folder), looped(clip, PLAIN_SECONDS, folder)
        plain = duration_of(sample) / cpu_seconds(partial(plain_script, sample, centres))
        bare = cpu_seconds(partial(decode_only, film))
        for features in options.features:
            spent, frames = extraction_seconds(film, folder, features)
            costs = 1000 * spent / frames, 1000 * (spent - bare) / frames
            yield clip.name, features, spent / bare, *costs, duration_of(film) / spent, plain


def keys(folder, options):
    extraction_seconds(data(DASHCAM), folder, "classic")
    for name, parameters in (("film-without-b.mp4", ":bframes=0"), ("film-with-b.mp4", "")):
        film = looped(as_h264(data(FILM), folder / name, TEN_SECONDS_APART + parameters), options.seconds, folder)
        spent, frames = extraction_seconds(film, folder, "classic", **{"extract.frames": "key"})
        yield name, frames, cpu_seconds(partial(decode_only, film)) / spent, duration_of(film) / spent


def films_with_cuts():
    """Each film, and the frames at which its later shots start."""
    cuts = json.loads(data("clips/shot_cuts.json").read_text())["cuts"]
    yield from ((data("clips") / name, frames) for name, frames in cuts.items() if frames)
    if data("transitions").exists():
        truth = json.loads(data("transitions/truth.json").read_text())
        yield from ((path, [last for _, last in truth[path.name]]) for path in data("transitions").glob("*.mp4"))


def missed_shots(folder, options):
    """A shot is missed if the key-frame pass stores no frame of it."""
    encodings = {"as published": None, "x264's defaults": "scenecut=40", "10 s apart": TEN_SECONDS_APART}
    for title, parameters in encodings.items():
        shots = found = 0
        for clip, cuts in films_with_cuts():
            with open(as_h264(clip, folder / "cuts.mp4", parameters) if parameters else clip, "rb") as file:
                times = [timed.time for timed in PieceReader(file, Piece())]
                taken = [times.index(row["time"]) for row in extract_piece(file, Piece(), Extract(frames="key")).rows]
            shots, found = shots + len(cuts) + 1, found + len(set(np.searchsorted(cuts, taken, "right")))
        yield title, shots, 1 - found / shots


def flow_truths():
    """Each pair's name and pictures, its true flow, and where that is known."""
    for folder in sorted(data("flow-gt/middlebury").iterdir()):
        truth = cv2.readOpticalFlow(str(folder / "flow10.flo"))
        yield folder.name, sorted(folder.glob("*.png")), truth, np.abs(truth).max(axis=2) < 1e9
    for path in sorted(data("flow-gt/kitti2012/flow_noc").iterdir()):
        coded, name = cv2.imread(str(path), cv2.IMREAD_UNCHANGED).astype(np.float32), path.name.partition("_")[0]
        pictures = sorted(data("flow-gt/kitti2012/image_0").glob(f"{name}_*"))
        yield f"KITTI {name}", pictures, (coded[..., [2, 1]] - 2**15) / 64, coded[..., 0] > 0


def flow_errors(folder, options):
    """The mean end-point error on the grid, in pixels at working size."""
    ways = (grid_flow, *(lambda *pair, a=a: on_grid(dense_flow(*pair, accurate=a)) for a in (False, True)))
    for name, paths, truth, is_known in flow_truths():
        shape = working_size(*truth.shape[1::-1], Extract().size)
        pair = [resized(cv2.imread(str(path), cv2.IMREAD_GRAYSCALE), *shape) for path in paths]
        known = on_grid(resized(is_known.astype(np.float32), *shape))
        sums, counts = on_grid(resized(truth * is_known[..., None], *shape)), known > 0.2
        wanted = sums[counts] / known[counts, None] * shape[0] / truth.shape[1]
        yield name, *(float(np.linalg.norm(way(*pair)[counts] - wanted, axis=1).mean()) for way in ways)


def two_workers(folder, options):
    """From the moment that the workers are ready, as starting Ray takes the same few seconds for any amount of work."""
    films = sized(8, 2)
    for number in range(films):
        looped(data(DASHCAM), options.seconds // films, folder).rename(folder / f"{number}.mp4")
    times = []
    for workers in (1, 2):
        store = open_store(folder / f".{workers}", quiet=True)
        with working(store.folder, {}, store.progress, workers=workers, new=True) as work:
            assert work.pool.size == workers
            started = time.perf_counter()
            pipeline.extract(work, pipeline.ExtractRequest([str(folder)]))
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


def memory(folder, options):
    seconds = options.seconds
    for length in sized((seconds, 10 * seconds), [seconds]):
        yield length, worker_peak(looped(data(DASHCAM), length, folder), folder / str(length))


def main():
    parts = {
        "speed": (
            [
                "film",
                "features",
                "times decoding",
                "ms a sampled frame",
                "not decoding",
                "video s a core s",
                "plain script",
            ],
            speed,
        ),
        "keys": (["film", "frames", "times as fast as decoding", "video s a core s"], keys),
        "missed": (["key frames", "shots", "share missed"], missed_shots),
        "flow": (["pair", "on the grid", "dense", "accurate"], flow_errors),
        "memory": (["film, s", "peak MB"], memory),
        "workers": (["workers", "seconds", "speed-up"], two_workers),
        "gist": (["version", "ms", "category precision at 10"], lambda *_: gists()),
    }
    parser = parser_of(__doc__, parts)
    parser.add_argument("--seconds", type=int, default=sized(600, 4))
    parser.add_argument("--features", nargs="+", choices=FEATURE_SETS, default=FEATURE_SETS)
    options = parser.parse_args()
    for header, measure in map(parts.get, options.parts):
        with scratch() as folder, one_thread():
            table(header, measure(folder, options))


if __name__ == "__main__":
    main()
