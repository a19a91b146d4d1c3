"""Hard cuts, beside PySceneDetect's adaptive detector."""

import json

import av
import numpy as np
from scenedetect import AdaptiveDetector, detect

from benchmarks.common import clips, data, decoded, scratch, sized, table
from flobject_scale.media.pieces import Piece
from flobject_scale.media.shots import frames_in_context
from flobject_scale.media.timeline import PieceReader
from tests.support.films import remux, write_video

FILMS, SHOTS = sized((6, 40), (1, 3))


def joined_films(videos, folder, seed):
    """Stretches of 0.4 to 3 s from videos that have no cuts of their own. Yields each film and its cuts."""
    random = np.random.default_rng(seed)
    frames = [list(decoded(video, width=384, height=216)) for video in videos]
    for number in range(FILMS):
        pictures, cuts, source = [], [], 0
        for _ in range(SHOTS):
            source = (source + random.integers(1, len(videos))) % len(videos)
            length = min(random.integers(10, 76), len(frames[source]))
            start = random.integers(len(frames[source]) - length + 1)
            cuts.append(len(pictures))
            pictures += frames[source][start : start + length]
        yield write_video(folder / f"{seed}-{number}.mp4", pictures, options={"crf": "26"}), cuts[1:]


def labelled_clips(folder):
    for name, cuts in json.loads(data("clips/shot_cuts.json").read_text())["cuts"].items():
        path = data("clips") / name
        with av.open(str(path)) as container:
            several_tracks = len(container.streams.video) > 1
        yield remux(path, folder / path.name) if several_tracks else path, cuts  # the labels are for the first


def ours(path):
    with open(path, "rb") as file:
        frames = frames_in_context(PieceReader(file, Piece()))
        return [number for number, frame in enumerate(frames) if frame.starts_shot][1:]


def theirs(path):
    return [start.frame_num for start, _ in detect(str(path), AdaptiveDetector())[1:]]


def scores(detector, films):
    """Precision, recall and F1. A cut may be one frame off, as the two number the frames of an AVI differently."""
    right = found = wanted = 0
    for path, cuts in films:
        guesses = detector(path)
        right += sum(any(abs(guess - cut) <= 1 for guess in guesses) for cut in cuts)
        found, wanted = found + len(guesses), wanted + len(cuts)
    return wanted, right / found, right / wanted, 2 * right / (found + wanted)


def main():
    with scratch() as folder:
        uncut = [clip for clip in clips() if clip.parent.name != "movies" and "armwrestling" not in clip.name]
        sets = {
            "joined from motion-masks (tuning)": joined_films(sorted(data("motion-masks/videos").iterdir()), folder, 0),
            "joined from clips": joined_films(uncut, folder, 1),
            "shot_cuts.json (model-labelled)": labelled_clips(folder),
        }
        detectors = {"flobject": ours, "PySceneDetect": theirs}
        films = {name: list(made) for name, made in sets.items()}
        rows = ((name, by, *scores(detectors[by], films[name])) for name in films for by in detectors)
        table(["films", "detector", "cuts", "precision", "recall", "F1"], rows)


if __name__ == "__main__":
    main()
