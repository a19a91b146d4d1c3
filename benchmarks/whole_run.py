"""The default run against the usual tools: PySceneDetect, ffmpeg at a frame a second, and then `transformers`."""

import shutil
import subprocess
import sys
import time
from itertools import islice

import psutil

from benchmarks.common import FLOBJECT, clips, data, decoded, scratch, sized, table
from flobject_scale.encoders.models.weights import find_weights
from flobject_scale.settings import Features
from tests.support.films import write_video

PEER = """
import glob, os, subprocess, sys
import cv2, numpy, scenedetect, torch, transformers

weights, folder, *films = sys.argv[1:]
for number, film in enumerate(films):
    scenedetect.detect(film, scenedetect.AdaptiveDetector())
    frames = ["-vf", "fps=1,scale=-14:252", "-q:v", "2", f"{folder}/{number}-%05d.jpg"]
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", "-i", film, *frames], check=True)
model = transformers.AutoModel.from_pretrained(weights).eval()
with torch.inference_mode():
    for path in glob.glob(f"{folder}/*.jpg"):
        pixels = (cv2.imread(path, cv2.IMREAD_COLOR_RGB) / 255 - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
        numpy.save(path, model(torch.tensor(pixels[None]).permute(0, 3, 1, 2).float()).pooler_output)
"""


def long_film(path, seconds=600):
    """720p H.264 with B-frames, joined from real footage so that no frame repeats."""
    sources = [*clips(), *sorted(data("motion-masks/videos").iterdir())]
    frames = (frame for source in sources for frame in decoded(source, width=1280, height=720))
    return write_video(
        path, islice(frames, sized(25 * seconds, 30)), options={"preset": "superfast", "crf": "23", "g": "250"}
    )


def cpu_and_wall(*command):
    """Seconds of a command and all that it starts. Ray's processes are not waited for, so the machine's are counted."""
    before, started = sum(psutil.cpu_times()[:3]), time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return sum(psutil.cpu_times()[:3]) - before, time.perf_counter() - started


def compared(name, films, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    ours = cpu_and_wall(FLOBJECT, "run", *films, "--store", folder / "store")
    theirs = cpu_and_wall(sys.executable, "-c", PEER, find_weights(Features().model).tensors.parent, folder, *films)
    return name, *(
        figure for own, peer in zip(ours, theirs, strict=True) for figure in (round(own), round(peer), peer / own)
    )


def main():
    with scratch() as folder:
        cpu_and_wall(FLOBJECT, "run", data("clips/movies/bikes.mp4"), "--store", folder / "warm-up")
        inputs = {"a 720p film": [long_film(folder / "film.mp4")]} | sized({"clips": clips()}, {})
        header = ["input", "CPU s", "the peers'", "speed-up", "seconds", "the peers'", "speed-up"]
        table(header, (compared(name, films, folder / "work") for name, films in inputs.items()))


if __name__ == "__main__":
    main()
