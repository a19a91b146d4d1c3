"""Shots beside PySceneDetect's adaptive detector, by the real commands."""

import json
import math
import subprocess
from collections import defaultdict
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scenedetect import AdaptiveDetector, detect

from benchmarks.common import FLOBJECT, WORKER_OPTIONS, clips, data, parser_of, scratch, sized, table
from flobject_scale.media.pieces import Piece
from flobject_scale.media.video.timeline import PieceReader
from tests.support.films import remux

SLACK = 2  # frames
MSVD_TRUTH = Path(__file__).with_name("msvd_shots.json")
CLIP_DISSOLVES = {"movies/nasa_13013.mp4": [(127, 152)]}  # model-labelled; the data's own labels have only cuts
PAUSE = 3  # frames between transitions that follow each other
DIM = "lutyuv=y=16+(val-16)/6:u=128+(val-128)/6:v=128+(val-128)/6"


class Kind(NamedTuple):
    effects: list  # of FFmpeg's xfade filter
    transitions: int = 1  # in a film
    grade: str = "null"  # a filter


KINDS = {
    "dissolves": Kind(["fade"]),
    "fades": Kind(["fadeblack", "fadewhite"]),
    "wipes": Kind(["wipeleft", "wiperight", "wipeup", "wipedown"]),
    "dim dissolves": Kind(["fade"], grade=DIM),
    "dissolves in a row": Kind(["fade"], transitions=2),
}
EACH = sized(50, 1)
X264 = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "18"]


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "fatal", "-y", *map(str, arguments)], check=True)


def flobject(*arguments):
    return subprocess.run([FLOBJECT, *map(str, arguments)], check=True, capture_output=True, text=True).stdout


def stored(folder, paths):
    store = next(path for number in count() if not (path := folder / f"store{number}").exists())
    flobject("extract", *paths, "--store", store, "--features=classic", "--set=features.words=20", *WORKER_OPTIONS)
    return store


def times_of(path):
    with open(path, "rb") as file:
        return [timed.time for timed in PieceReader(file, Piece())]


def detected(folder, paths):
    """For each detector, the frames at which each film's later shots start."""
    starts = defaultdict(list)
    for shot in map(json.loads, flobject("shots", "--store", stored(folder, paths), "--json").splitlines()):
        starts[shot["source"]].append(shot["start"])
    ours = [np.searchsorted(times_of(path), starts[str(path)][1:]).tolist() for path in paths]
    theirs = [[start.frame_num for start, _ in detect(str(path), AdaptiveDetector())[1:]] for path in paths]
    return {"flobject": ours, "PySceneDetect": theirs}


def matches(frames, truth):
    """How many transitions were found. A frame counts for one of them, even if two are close together."""
    unused = list(frames)
    for first, last in sorted(truth):
        if near := [frame for frame in unused if first - SLACK <= frame <= last + SLACK]:
            unused.remove(near[0])
    return len(frames) - len(unused)


def scores(found, truths):
    """The transitions, those that were found, the false ones, and F1. A second finding of one is false."""
    right = sum(matches(frames, truth) for frames, truth in zip(found, truths, strict=True))
    wanted, guessed = sum(map(len, truths)), sum(map(len, found))
    return wanted, right, guessed - right, 2 * right / max(wanted + guessed, 1)


def single_shots():
    cuts = json.loads(data("clips/shot_cuts.json").read_text())["cuts"]
    return [clip for clip in clips() if clip.parent.name != "movies" or cuts.get(f"movies/{clip.name}") == []]


def dimmed(path, folder):
    copy = folder / f"dim-{path.name}"
    ffmpeg("-i", path, "-vf", DIM, "-fps_mode", "passthrough", "-an", *X264, copy)
    return copy


def real(folder):
    cuts = json.loads(data("clips/shot_cuts.json").read_text())["cuts"]
    edited = {data("clips") / name: [(n, n) for n in cuts[name]] + CLIP_DISSOLVES.get(name, []) for name in cuts}
    sets = {"clips with cuts (model-labelled)": edited}
    if data("msvd").exists():
        truth = json.loads(MSVD_TRUTH.read_text())
        msvd = {path: truth.get(path.name, []) for path in sorted(data("msvd/videos").iterdir())}
        sets["msvd (model-labelled)"] = msvd
        sets["msvd, dimmed"] = {dimmed(path, folder): truth for path, truth in msvd.items()}
    if data("transitions").exists():
        truth = json.loads(data("transitions/truth.json").read_text())
        sets["transitions"] = {path: truth[path.name] for path in sorted(data("transitions").glob("*.mp4"))}
        sets["transitions, dimmed"] = {dimmed(path, folder): truth for path, truth in sets["transitions"].items()}
    for name, films in sets.items():
        # The labels are for a file's first track.
        paths = [remux(path, folder / path.name) if "nasa" in path.name else path for path in films]
        gradual = [[(first, last) for first, last in truth if last - first > SLACK] for truth in films.values()]
        for detector, found in detected(folder, paths).items():
            yield name, detector, *scores(found, list(films.values())), *scores(found, gradual)[:2]


def joined_film(path, random, lengths, kind):
    """Join stretches of 4 s with FFmpeg's transitions of 0.3 to 2 s, and return each one's first and last frame."""
    overlaps = [int(random.integers(8, 51)) for _ in range(kind.transitions)]
    inputs, filters, truth = [], [], []
    for number, video in enumerate(random.choice(list(lengths), kind.transitions + 1, replace=False)):
        inputs += ["-ss", random.uniform(0, lengths[video] - 4), "-t", 4, "-i", video]
        filters.append(f"[{number}:v]setpts=PTS-STARTPTS,fps=25,scale=480:270,setsar=1,format=yuv420p[shot{number}]")
    film, start = "shot0", 40
    for number, frames in enumerate(overlaps, 1):
        effect = f"xfade={random.choice(kind.effects)}:duration={frames / 25}:offset={start / 25}"
        filters.append(f"[{film}][shot{number}]{effect}[film{number}]")
        truth.append((start, start + frames))
        film = f"film{number}"
        start += frames + PAUSE
    filters.append(f"[{film}]format=yuv420p,{kind.grade}")
    ffmpeg(*inputs, "-filter_complex", ";".join(filters), "-an", *X264[:4], path)
    return truth


def generated_films(folder):
    """Yield each kind's name, films and truths. They are made of clips which the networks were not fitted to."""
    random = np.random.default_rng(0)
    lengths = {path: seconds for path in single_shots() if (seconds := times_of(path)[-1]) > 4}
    for name, kind in KINDS.items():
        paths = [folder / f"{name}{number}.mp4" for number in range(math.ceil(EACH / kind.transitions))]
        yield name, paths, [joined_film(path, random, lengths, kind) for path in paths]


def generated(folder):
    for name, paths, truths in generated_films(folder):
        for detector, found in detected(folder, paths).items():
            yield name, detector, *scores(found, truths)


def false(folder):
    dropped = folder / "dropped.mp4"
    ffmpeg(
        "-i",
        data(sized("clips/traffic/lrs-highway.mpg", "clips/people/lrs-shop.avi")),
        "-vf",
        "setpts=4.45*PTS,fps=10,scale=160:120",
        dropped,
    )
    sets = {"clips": single_shots(), "motion-masks (fitted to)": sorted(data("motion-masks/videos").iterdir())}
    for name, paths in (sets | {"a fixed camera with dropped frames": [dropped]}).items():
        minutes = sum(times_of(path)[-1] for path in paths) / 60
        for detector, found in detected(folder, paths).items():
            where = ", ".join(f"{path.name} {frames}" for path, frames in zip(paths, found, strict=True) if frames)
            yield name, detector, minutes, sum(map(len, found)), where


def main():
    found = ["detector", "transitions", "found", "false", "F1"]
    parts = {
        "real": (["films", *found, "gradual", "gradual, found"], real),
        "generated": (["kind", *found], generated),
        "false": (["single shots", "detector", "minutes", "false cuts", "frames"], false),
    }
    for header, measure in map(parts.get, parser_of(__doc__, parts).parse_args().parts):
        with scratch() as folder:
            table(header, measure(folder))


if __name__ == "__main__":
    main()
