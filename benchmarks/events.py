"""Events, `moving`, and the shots' motion and flags, against masks and against films with known contents.

Events are judged beside DVR-Scan, which `make peers` installs. With `--keep DIR`, the films and DVR-Scan's answers are
kept there for the next run.
"""

import csv
import json
import os
import re
import subprocess
from itertools import islice
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import data, decoded, parser_of, scratch, sized, table
from benchmarks.surveillance import NUISANCES, write_film, write_video
from flobject_scale import open_store
from flobject_scale.vision.flow import NOMINAL_LINES, dense_flow, pixel_grid
from flobject_scale.vision.picture import resized, working_size

DVR_SCAN = Path(os.environ.get("FLOBJECT_DVR_SCAN", Path(__file__).parents[1] / ".venv-peers/dvr-scan/bin/dvr-scan"))
DVR_SETTINGS = {"DVR-Scan": [], "DVR-Scan, -t 1 -l 0.3s": ["-t", "1", "-l", "0.3s"]}
DVR_PADDING = (1.5, 2.0)  # seconds that it adds before and after an event, which are taken off again
FILM_SECONDS = sized(150, 6)
CONDITIONS = sized({name: (name,) for name in NUISANCES}, {}) | {"all": NUISANCES}
LONGEST_PAUSE = 1.5  # seconds, within one true event
MASK_RATE = 25


def extracted(folder, videos):
    store = open_store(folder / "store", features="classic", workers=0, quiet=True)
    store.extract(list(videos))
    return store


def fixed_cameras():
    with data("motion-masks/index.csv").open() as index:
        names = [row["name"] for row in csv.DictReader(index) if row["camera"] != "moving"]
    return [path for name in names if (path := data(f"motion-masks/videos/{name}.mp4")).exists()]


def moves_by_mask(video):
    """For each frame, whether it has 20 masked pixels, a tenth of which are not masked 0.4 s before or after."""
    paths = sorted(data(f"motion-masks/masks/{video.stem}").iterdir())
    masks = np.array([cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) == 255 for path in paths])
    numbers = np.arange(len(masks))
    areas = masks.sum(axis=(1, 2))
    kept = [(masks & masks[(numbers + lag).clip(0, numbers[-1])]).sum(axis=(1, 2)) for lag in (-10, 10)]
    return (areas >= 20) & (np.min(kept, axis=0) < 0.9 * areas)


def spans_of(flags, rate):
    spans = []
    for time in np.flatnonzero(flags) / rate:
        if spans and time - spans[-1][1] <= LONGEST_PAUSE:
            spans[-1][1] = time + 1 / rate
        else:
            spans.append([time, time + 1 / rate])
    return spans


def moving_frames(folder, _):
    """`moving`, beside calling every frame moving. People walk in every frame of the sets that have no masks."""
    sets = {"fixed cameras of motion-masks": fixed_cameras(), "vtest": [data("clips/people/opencv-vtest.avi")]}
    sets |= {"davis-train": sorted(data("davis-train/videos").iterdir())}
    sets |= {"DAVIS validation": sorted(data("motion-masks/videos").glob("davis-*"))}
    sets |= {name: [data(f"mot/{name}.mp4")] for name in ("PETS09-S2L1", "TUD-Campus", "MOT16-11")}
    sets = {name: videos for name, videos in sets.items() if videos and videos[0].exists()}
    store = extracted(folder, [video for videos in sets.values() for video in videos])
    rows = []
    for name, videos in sets.items():
        said, true = [], []
        for video in videos:
            frames = store.dataset("frames", sources=video).to_arrow()
            said += frames["moving"].to_pylist()
            numbers = np.rint(frames["time"].to_numpy() * MASK_RATE).astype(int)
            true += [*moves_by_mask(video)[numbers]] if video in fixed_cameras() else [True] * len(frames)
        both = np.sum(np.logical_and(said, true))
        seconds = [sum(span.end - span.start for span in ask(sources=videos)) for ask in (store.events, store.shots)]
        covered = seconds[0] / seconds[1]
        rows.append([name, len(said), both / sum(true), both / max(sum(said), 1), float(np.mean(true)), covered])
    table(["`moving`", "frames", "recall", "precision", "precision of always", "time in events"], rows)


def generated_films(keep, split):
    """The true events of one film for each condition, by its path. Only the split "tuning" was tuned on."""
    photographs = sorted(data("camvid/train" if split == "tuning" else "coco100/images").iterdir())
    truths = {}
    for number, (name, nuisances) in enumerate(CONDITIONS.items()):
        seed = number + (0 if split == "tuning" else 101)
        path = keep / f"{split}-{name}.mp4"
        truth = path.with_suffix(".json")
        if not truth.exists():
            photograph = photographs[np.random.default_rng(seed).integers(len(photographs))]
            truth.write_text(json.dumps(write_film(path, photograph, seed, FILM_SECONDS, nuisances)))
        truths[path] = json.loads(truth.read_text())
    return truths


def dvr_scan(video, options, seconds, keep):
    answer = keep / f"{video.stem}{''.join(options)}.txt"
    if not answer.exists():
        command = [DVR_SCAN, "-i", video, "--scan-only", "--quiet", "--ignore-user-config", *options]
        answer.write_text(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    times = [
        3600 * int(h) + 60 * int(m) + float(s) for h, m, s in re.findall(r"(\d+):(\d+):([\d.]+)", answer.read_text())
    ]
    return [
        (start + DVR_PADDING[0] * (start > 0.1), end - DVR_PADDING[1] * (end < seconds - 0.1))
        for start, end in zip(times[::2], times[1::2], strict=True)
    ]


def judged(found, true):
    """Missed events, false ones, those with both bounds within a second, and the seconds that are wrong.

    An event is found if its intersection over union with a listed one is over a half.
    """
    matched = close = shared = 0
    for start, end in true:
        for other_start, other_end in found:
            overlap = max(min(end, other_end) - max(start, other_start), 0)
            shared += overlap
            if overlap > (max(end, other_end) - min(start, other_start)) / 2:
                matched += 1
                close += max(abs(start - other_start), abs(end - other_end)) <= 1
    wrong_seconds = sum(max(end - start, 0) for start, end in (*found, *true)) - 2 * shared
    return np.array([len(true) - matched, len(found) - matched, close, wrong_seconds])


def events(folder, keep):
    sets = {
        "fixed cameras of motion-masks": {path: spans_of(moves_by_mask(path), MASK_RATE) for path in fixed_cameras()}
    }
    sets |= {f"generated, {split}": generated_films(keep, split) for split in ("tuning", "held-out")}
    store = extracted(folder, [video for truths in sets.values() for video in truths])
    rows = []
    for name, truths in sets.items():
        totals = {}
        for video, true in truths.items():
            seconds = store.shots(sources=video)[-1].end
            found = {"flobject": [(event.start, event.end) for event in store.events(sources=video)]}
            if DVR_SCAN.exists():
                found |= {tool: dvr_scan(video, options, seconds, keep) for tool, options in DVR_SETTINGS.items()}
            found["one event, of all"] = [(0, seconds)]
            for tool, spans in found.items():
                totals[tool] = totals.get(tool, 0) + judged(spans, true)
            print(video.name, {tool: judged(spans, true).round(1).tolist() for tool, spans in found.items()})
        count = sum(map(len, truths.values()))
        rows += [[name, tool, count, *total.round().astype(int)] for tool, total in totals.items()]
    table(["videos", "by", "true events", "missed", "false", "bounds within 1 s", "wrong seconds"], rows)


def moved_over(photograph, pan, zoom, turn, frames=75):
    """A camera's path over a still: pixels, a share of the size, and degrees a frame."""
    still = resized(cv2.imread(str(photograph), cv2.IMREAD_COLOR_RGB), 1600, 1200)
    for number in range(-frames // 2, frames // 2):
        move = cv2.getRotationMatrix2D((800, 600), turn * number, (1 + zoom) ** number)
        move[:, 2] -= np.add((480, 420), np.multiply(pan, number))
        yield cv2.warpAffine(still, move, (640, 360))


def flags(folder, _):
    """Cameras that move over stills should be `rigid`, and dimmed action neither `static` nor `black`."""
    paths = [((1, 0), 0, 0), ((3, 1), 0, 0), ((-10, 2), 0, 0), ((0, 0), 0.004, 0), ((2, -2), -0.006, 0.1)]
    photographs = sorted(data("ecssd/images").iterdir())[: sized(20, 2)]
    pans = [
        write_video(folder / f"pan{number}.mp4", moved_over(photograph, *paths[number % len(paths)]), rate=25)
        for number, photograph in enumerate(photographs)
    ]
    dim = [
        write_video(folder / f"dim-{video.name}", (frame // 12 for frame in decoded(video, width=426, height=240)), 25)
        for video in sorted(data("davis-train/videos").iterdir())
    ]
    store = extracted(folder, pans + dim)
    rows = []
    for name, videos in (("moves over stills", pans), ("davis-train at a twelfth of its light", dim)):
        shots = store.shots(sources=videos)
        counts = [sum(flag in shot.flags for shot in shots) for flag in ("rigid", "static", "black")]
        rows.append([name, len(shots), *counts, max(shot.object_motion for shot in shots)])
    table(["videos", "shots", "`rigid`", "`static`", "`black`", "most object motion"], rows)


def speeds_by_mask(video):
    """The camera's and the object's motion by dense flow, with the camera fitted outside the true mask."""
    speeds = []
    frames = decoded(video)
    for number, first in zip(range(0, 10**6, 12), frames, strict=False):
        second = next(iter([*islice(frames, 11)]), None)
        if second is None:
            break
        size = working_size(*first.shape[1::-1], NOMINAL_LINES)
        mask = cv2.imread(str(video.parents[1] / f"masks/{video.stem}/{number:05}.png"), cv2.IMREAD_GRAYSCALE)
        is_object = resized(mask, *size, cv2.INTER_NEAREST) > 200
        flow = dense_flow(resized(first, *size), resized(second, *size), accurate=True)
        points = pixel_grid(*size[::-1])
        camera, _ = cv2.findHomography(points[~is_object][::40], (points + flow)[~is_object][::40], cv2.RANSAC, 1)
        camera_flow = cv2.perspectiveTransform(points, camera) - points
        own = np.linalg.norm(flow - camera_flow, axis=2) * is_object
        speeds.append((np.linalg.norm(camera_flow, axis=2).mean(), own.mean()))
    return np.mean(speeds, axis=0)


def speeds(folder, _):
    sets = {
        "davis-train": sorted(data("davis-train/videos").iterdir()),
        "DAVIS validation": sorted(data("motion-masks/videos").glob("davis-*")),
    }
    others = [path for path in (*fixed_cameras(), data("clips/other/cockatoo.mp4")) if path.exists()]
    store = extracted(folder, [*others, *(video for videos in sets.values() for video in videos)])

    def measured(video):
        shot = max(store.shots(sources=video), key=lambda shot: shot.end - shot.start)
        return shot.camera_motion, shot.object_motion

    table(["video", "camera motion", "object motion"], [[video.stem, *measured(video)] for video in others])
    rows = []
    for name, videos in sets.items():
        ratios = np.array([np.divide(measured(video), speeds_by_mask(video)) for video in videos])
        rows.append([name, *np.median(ratios, axis=0), *np.mean((ratios > 0.5) & (ratios < 2), axis=0)])
    table(["against the masks", "camera, median ratio", "objects", "camera, within a factor of 2", "objects"], rows)


PARTS = {"moving": moving_frames, "events": events, "flags": flags, "speeds": speeds}


def main():
    parser = parser_of(__doc__, PARTS)
    parser.add_argument("--keep", type=Path, metavar="DIR")
    arguments = parser.parse_args()
    for part in arguments.parts:
        with scratch() as folder:
            keep = (arguments.keep or folder).resolve()
            keep.mkdir(exist_ok=True)
            PARTS[part](folder, keep)


if __name__ == "__main__":
    main()
