"""Tracks, through the commands with their defaults: masks, identities, counts of vehicles, and speed.

One store has all the videos, and learns from them with no label. The tracker's settings are chosen on `davis-train`,
PETS09 and the fixed cameras. The other DAVIS videos, TUD-Campus and MOT16-11 are for reporting.
"""

import json
import os
import resource
import shutil
import subprocess
import sys
from fnmatch import fnmatch
from fractions import Fraction
from functools import cache
from itertools import chain, islice
from pathlib import Path

import av
import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.common import FLOBJECT, WORKERS, data, decoded, parser_of, scratch, sized, table
from benchmarks.plain_tracker import mog2_boxes, supplied_boxes, tracked
from flobject_scale.evaluation.track_measures import identity_scores
from tests.support.films import concatenated, write_video
from tests.support.stores import QUICK_OPTIONS, flobject

FOLDERS = ["davis-train/videos", *sized(["clips", "motion-masks/videos"], [])]
MASK_SETS = sized({"motion-masks": "davis-*", "davis-train": "*"}, {"davis-train": "*"})
ROADS = json.loads(Path(__file__).with_name("traffic_counts.json").read_text())["videos"]
ROADS = sized(ROADS, {"mot/PETS09-S2L1.mp4": ROADS["clips/traffic/intel-car-detection.mp4"]})
SAME_CROSSING = 0.5  # seconds
HD = sized({"width": 1280, "height": 720}, {"width": 160, "height": 90})
ROAD_RATE = Fraction(25, 2)
SLOT_FRAMES = sized(75, 10)  # a long film is made of slots of 6 s, each empty or with one car
SLOTS = sized(600, 10)
EVENTS = sized(6, 1)


def command(*arguments):
    """Run a command, and return its lines of JSON."""
    result = flobject(*arguments, "--json")
    if result.returncode:
        sys.exit(f"flobject {arguments[0]} failed:\n{result.stdout}{result.stderr}")
    return [json.loads(line) for line in result.stdout.splitlines()]


def rows_by_stem(*arguments):
    """Run `evaluate`, and return its table's rows by the stem in their first column."""
    (answer,) = command("evaluate", *arguments)
    return {Path(next(iter(row.values()))).stem: row for row in answer["rows"]}


def sources(videos):
    return [f"--source={video}" for video in videos]


class Bench:
    """The folder with the store, and the options of this run."""

    def __init__(self, folder, only, workers):
        self.folder = folder
        self.only = only
        self.store = f"--store={folder / 'store'}"
        self.workers = [] if workers is None else [f"--workers={workers}"]
        corpus = [*map(data, FOLDERS), *data("mot").glob("*.mp4")]
        command("run", *corpus, self.store, *self.workers, *sized([], QUICK_OPTIONS))

    def tracked(self, videos):
        """Track those of the videos that `--only` allows, and return them."""
        chosen = [video for video in videos if any(fnmatch(video.stem, name) for name in self.only)]
        if chosen:
            command("track", *chosen, self.store, *self.workers)
        return sorted(chosen)


def masks(bench):
    """The IoU of all tracks together, beside that of `analyze` on 20 single frames of each video."""
    for name, pattern in MASK_SETS.items():
        videos = bench.tracked(data(f"{name}/videos").glob(pattern))
        if not videos:
            continue
        truth = data(f"{name}/masks")
        ours = rows_by_stem("tracks", truth, bench.store, *sources(videos))
        stills = rows_by_stem("objectness", *videos, f"--masks={truth}", bench.store, f"--frames={sized(20, 1)}")
        table(
            [name, "tracks", "IoU", "boundary F", "`analyze`, IoU"],
            ((stem, row["tracks"], row["IoU"], row["boundary F"], stills[stem]["IoU"]) for stem, row in ours.items()),
        )


def baselines(video):
    """The IDF1 of the plain tracker on MOG2's boxes, and on the supplied detections."""
    truth = np.loadtxt(video.with_suffix(".gt.txt"), delimiter=",")[:, :8]
    all_boxes = mog2_boxes(video), supplied_boxes(video.with_suffix(".det.txt"))
    return [identity_scores(truth, tracked(boxes))["IDF1"] for boxes in all_boxes]


def identities(bench):
    videos = bench.tracked(data("mot").glob("*.mp4"))
    if not videos:
        return
    ours = rows_by_stem("tracks", data("mot"), bench.store, *sources(videos))
    plain = {video.stem: baselines(video) for video in videos}
    plain["mean"] = np.mean(list(plain.values()), axis=0).tolist()
    measures = ["true tracks", "tracks", "HOTA", "MOTA", "switches", "precision", "recall", "IDF1"]
    table(
        ["sequence", *measures, "IDF1 on MOG2", "IDF1 on supplied detections"],
        ((stem, *(row[name] for name in measures), *plain[stem]) for stem, row in ours.items()),
    )


def matched_crossings(true_times, times):
    """How many counted crossings can each be paired with a true one at about the same time."""
    is_close = np.abs(np.subtract.outer(true_times, times)) <= SAME_CROSSING
    return int(is_close[linear_sum_assignment(is_close, maximize=True)].sum())


def counts(bench):
    """The error adds up both directions. The last column shows whether misses and false counts have cancelled."""
    roads = {data(name): road for name, road in ROADS.items()}
    rows = []
    for video in bench.tracked(roads):
        road = roads[video]
        answers = command("tracks", bench.store, *sources([video]), "--line", ",".join(map(str, road["line"])))
        true_total = sum(road["counts"].values())
        errors = 0
        matched = 0
        for direction, true_times in road["times"].items():
            times = [time for answer in answers if answer["direction"] == direction for time in answer["times"]]
            errors += abs(len(times) - len(true_times))
            matched += matched_crossings(true_times, times)
        counted = sum(answer["count"] for answer in answers)
        rows.append((video.stem, true_total, counted, f"{errors / true_total:.0%}", matched))
    table(["video", "model-labelled", "counted", "error", f"within {SAME_CROSSING} s of a true crossing"], rows)


def busy_films(folder):
    """Real footage at 720p with movement throughout, by what it shows. It has 25 frames a second, unless that says."""
    people = decoded(data("mot/PETS09-S2L1.mp4"), **HD)
    traffic = decoded(data(sized("motion-masks/videos/cdnet-highway.mp4", "mot/PETS09-S2L1.mp4")), **HD)
    frames = sized(750, 20)
    chases = chain.from_iterable(decoded(video, **HD) for video in sorted(data("davis-train/videos").iterdir()))
    return {
        "people, 12.5 frames a second": write_video(folder / "people.mp4", islice(people, frames // 2), rate=ROAD_RATE),
        "traffic": write_video(folder / "traffic.mp4", islice(traffic, frames)),
        "animals and riders, a moving camera": write_video(folder / "chases.mp4", islice(chases, frames)),
    }


@cache
def road_slots(folder):
    """Two short videos that are encoded alike: an empty road, and a car that crosses it."""
    video = data(sized("clips/traffic/intel-car-detection.mp4", "mot/PETS09-S2L1.mp4"))
    pictures = list(islice(decoded(video, **sized({}, HD)), 2 * SLOT_FRAMES))
    half = SLOT_FRAMES // 2
    empty = pictures[: SLOT_FRAMES - half] + pictures[half:0:-1]  # to and fro, so that it loops
    car = pictures[2 * SLOT_FRAMES // 3 :][:SLOT_FRAMES]
    return [write_video(folder / name, part, rate=ROAD_RATE) for name, part in [("empty.mp4", empty), ("car.mp4", car)]]


def quiet_film(folder, slots):
    """A film of so many slots, of which `EVENTS` have a car."""
    empty, car = road_slots(folder)
    with_car = {(2 * number + 1) * slots // (2 * EVENTS) for number in range(EVENTS)}
    return concatenated([car if slot in with_car else empty for slot in range(slots)], folder / f"road-{slots}.mp4")


def core_seconds(*arguments):
    """The CPU time of a command and its decoder, held to one core."""
    core = {min(os.sched_getaffinity(0))}
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [FLOBJECT, *arguments, "--workers=0"],
        stdout=subprocess.DEVNULL,
        check=True,
        preexec_fn=lambda: os.sched_setaffinity(0, core),
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speed(bench):
    """The times include starting the command and loading the model. Extraction and training come before them."""
    with scratch() as folder:
        films = busy_films(folder)
        films["a road, 99% empty"] = quiet_film(folder, SLOTS)
        films["the same cars in a tenth of the time"] = quiet_film(folder, SLOTS // 10)
        store = f"--store={shutil.copytree(bench.folder / 'store', folder / 'store')}"
        command("run", *films.values(), store, *bench.workers)
        rows = []
        for name, film in films.items():
            with av.open(str(film)) as container:
                length = container.duration / av.time_base
            seconds = core_seconds("track", film, store)
            tracks = len(command("tracks", store, *sources([film])))
            rows.append((name, round(length), tracks, f"{seconds:.1f}", seconds / length))
        table(["film", "seconds long", "tracks", "core seconds", "for each second of film"], rows)


PARTS = {part.__name__: part for part in (masks, identities, counts, speed)}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--out", type=Path, help="a folder that keeps the store, with its tracks, for the next run")
    parser.add_argument("--only", nargs="+", default=["*"], metavar="GLOB", help="the stems of the videos to score")
    parser.add_argument("--workers", type=int, default=WORKERS)
    options = parser.parse_args()
    with scratch() as folder:
        bench = Bench((options.out or folder).resolve(), options.only, options.workers)
        for name in options.parts:
            PARTS[name](bench)


if __name__ == "__main__":
    main()
