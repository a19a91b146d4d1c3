"""Seeded pairs of real footage in which the right file to keep is known. The `ffmpeg` command makes the videos."""

import subprocess
import wave
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.alterations import frames_of
from flobject_scale.media.video.timeline import survey
from flobject_scale.vision.picture import scaled

SECONDS = 5
_SAMPLE_RATE = 44100
_VISIBLE = 8  # grey levels
_SEPIA = "colorchannelmixer=.393:.769:.189:0:.349:.686:.168:0:.272:.534:.131"
_LOGO = "drawbox=iw*0.78:ih*0.06:iw*0.17:ih*0.09:{colour}:fill,drawbox=iw*0.8:ih*0.085:iw*0.13:ih*0.04:black@0.6:fill"


class Case(NamedTuple):
    kind: str
    files: list[str]
    safe: list[str]  # the files that may be kept; none if each has something of its own


def ffmpeg(*arguments):
    subprocess.run(["ffmpeg", "-v", "error", "-nostdin", "-y", *map(str, arguments)], check=True)


def x264(crf):
    return ["-c:v", "libx264", "-preset", "veryfast", "-crf", crf, "-pix_fmt", "yuv420p", "-threads", 1]


def resizing(factor, method="bicubic"):
    return f"scale=trunc(iw*{factor}/2)*2:trunc(ih*{factor}/2)*2:flags={method}"


def write_tune(path, random):
    """Stereo notes with overtones, over a little hiss."""
    times = np.arange(_SAMPLE_RATE // 4) / _SAMPLE_RATE
    notes = []
    for _ in range(4 * SECONDS):
        pitch = 110 * 2 ** (random.integers(36) / 12)
        tone = sum(np.sin(2 * np.pi * pitch * overtone * times) / overtone for overtone in range(1, 12))
        sound = (0.15 * tone + 0.03 * random.standard_normal(len(times))) * np.exp(-6 * times)
        notes.append(sound[:, None] * random.uniform(0.2, 1, 2))
    with wave.open(str(path), "wb") as file:
        file.setparams((2, 2, _SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((32767 * np.concatenate(notes)).astype("<i2").tobytes())
    return path


def write_master(source, folder, random):
    """The source's first seconds with sound. H.264 in MP4 is copied, and so keeps the flaws that it came with."""
    with open(source, "rb") as file:
        piece = survey(file)[0]
    is_copied = piece.codec == "h264" and source.suffix == ".mp4" and piece.shape[1] <= 480
    picture = ["-c:v", "copy"] if is_copied else ["-vf", resizing(min(480 / piece.shape[1], 1)), *x264(18)]
    tune = write_tune(folder / "tune.wav", random)
    master = folder / "master.mp4"
    seconds = min(SECONDS, piece.last_time)
    ffmpeg("-i", source, "-i", tune, "-map", "0:v:0", "-map", "1:a", "-t", seconds, *picture, "-c:a", "aac", master)
    tune.unlink()
    return master


def plain_encodings(random):
    """Each kind's file type and options."""
    return {
        "re-encoded": ("mp4", x264(random.integers(20, 33))),
        "re-encoded smaller": (
            "mp4",
            ["-vf", resizing(random.choice([0.5, 0.66, 0.75])), *x264(random.integers(21, 29))],
        ),
        "as HEVC": (
            "mkv",
            ["-c:v", "libx265", "-preset", "ultrafast", "-x265-params", "log-level=none", "-c:a", "aac"],
        ),
        "as MPEG-4": ("avi", ["-c:v", "mpeg4", "-q:v", random.integers(4, 10), "-c:a", "libmp3lame"]),
    }


def degraded_encodings(random, rate):
    """The same for copies that lack something. They are encoded finely, so as to be the larger file."""
    fine = x264(random.integers(12, 17))
    shrunk = random.uniform(0.4, 0.6)
    filters = {
        "blurred upscale": f"{resizing(shrunk)},{resizing(random.uniform(1.2, 1.6) / shrunk)}",
        "upscale": resizing(random.choice([1.25, 1.5]), random.choice(["bicubic", "lanczos", "bilinear"])),
        "blurred": f"gblur=sigma={random.uniform(0.7, 2):.2f}",
        "blurred and sharpened": "gblur=sigma=1.2,unsharp=5:5:1.5",
        "blurred with grain": f"gblur=sigma=1,noise=c0s={random.integers(6, 16)}:c0f=t",
        "half the frames": f"fps={rate / 2}",
        "half the frames, doubled": f"fps={rate / 2},fps={rate}",
        "sepia": _SEPIA,
        "grey": "hue=s=0",
        "graded": f"eq=contrast={random.uniform(1.2, 1.5):.2f}:saturation={random.choice([0.5, 1.6])}",
        "watermark": _LOGO.format(colour=f"white@{random.choice([0.4, 0.7, 1])}"),
        "cropped": f"crop=trunc(iw*0.44)*2:trunc(ih*0.44)*2,{resizing(1.2)}",
    }
    sounds = {
        "silent": ["-an"],
        "muted in part": ["-af", "volume=0:enable='between(t,1,2)'"],
        "a word muted": ["-af", "volume=0:enable='between(t,1,1.2)'"],
        "sound late": ["-af", "adelay=180:all=1"],
        "mono": ["-ac", 1],
        "muffled": ["-ar", 11025],
    }
    encodings = {kind: ["-vf", graph, *fine, "-c:a", "copy"] for kind, graph in filters.items()}
    encodings |= {kind: [*fine, *options] for kind, options in sounds.items()}
    encodings["a few frames dropped"] = ["-vf", "select='mod(n,14)-5'", "-vsync", "vfr", *fine, "-c:a", "copy"]
    return {kind: ("mp4", options) for kind, options in encodings.items()}


def encoded_case(kind, master, encoding):
    suffix, options = encoding
    copy = master.with_name(f"copy.{suffix}")
    ffmpeg("-i", master, *options, copy)
    return Case(kind, [str(master), str(copy)], [str(master)])


def damaged_case(master, random):
    """A fine encoding, in the middle of which a stretch of bytes is lost."""
    copy = master.with_name("copy.ts")
    ffmpeg("-i", master, *x264(12), "-g", 25, "-c:a", "aac", copy)
    data = copy.read_bytes()
    start = int(len(data) * random.uniform(0.3, 0.6))
    copy.write_bytes(data[:start] + bytes(len(data) // 30) + data[start + len(data) // 30 :])
    return Case("damaged", [str(master), str(copy)], [str(master)])


def edited_case(kind, master, other, random):
    """Two edits of one length, in which a span differs: it is other footage, or the same from another time."""
    with open(master, "rb") as file:
        piece = survey(file)[0]
    length = random.uniform(0.2, 0.3 * piece.last_time)
    start = random.uniform(0.1, 0.4) * piece.last_time
    width, height = piece.shape
    insert = other if kind == "a shot replaced" else master
    order = "null" if kind == "a shot replaced" else "reverse"
    graph = (
        f"[1:v]{order},scale={width}:{height},setpts=PTS-STARTPTS[insert];"
        f"[0:v][insert]overlay=enable='between(t,{start},{start + length})':eof_action=repeat"
    )
    copy = master.with_name("copy.mp4")
    inputs = ["-i", master, "-t", SECONDS, "-i", insert]
    ffmpeg(*inputs, "-filter_complex", graph, "-t", piece.last_time + 1 / piece.rate, *x264(20), "-c:a", "copy", copy)
    return Case(kind, [str(master), str(copy)], [] if kind == "a shot replaced" else [str(master)])


def inset_case(master, other, random):
    with open(master, "rb") as file:
        piece = survey(file)[0]
    width, height = (round(side * random.choice([0.6, 1])) * 2 for side in piece.shape)
    graph = f"[1:v]scale={width}:{height}[host];[0:v]scale={width // 2}:{height // 2}[own];[host][own]overlay=W-w:0"
    copy = master.with_name("copy.mp4")
    inputs = ["-i", master, "-stream_loop", 9, "-i", other]
    ffmpeg(*inputs, "-filter_complex", graph, "-t", piece.last_time + 1 / piece.rate, *x264(20), "-c:a", "copy", copy)
    return Case("in another's corner", [str(master), str(copy)], [])


def write_jpeg(path, picture, quality):
    cv2.imwrite(str(path), picture[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, int(quality)])
    return str(path)


def burst_case(source, folder, random):
    """Photographs a moment apart. If two of them show no change at all, either can stand for the other."""
    frames = [picture for _, picture in frames_of(source, 0.3, 1.3)]
    step = random.integers(2, max(len(frames) // 3, 3))
    pictures = frames[::step][:3]
    files = [write_jpeg(folder / f"{number}.jpg", picture, 92) for number, picture in enumerate(pictures)]
    changes = [cv2.blur(cv2.absdiff(*pair), (5, 5)).max() for pair in combinations(pictures, 2)]
    return Case("burst", files, files if min(changes) < _VISIBLE else [])


def photograph_case(kind, photograph, folder, random):
    master = folder / f"master{photograph.suffix}"
    master.write_bytes(photograph.read_bytes())
    picture = cv2.imread(str(master), cv2.IMREAD_COLOR_RGB)
    quality = 97
    if kind == "photograph saved again":
        picture = scaled(picture, random.choice([1, 0.5, 0.75]))
        quality = random.integers(40, 80)
    elif kind == "photograph enlarged":
        picture = scaled(scaled(picture, random.choice([1, 0.6])), 2)
    elif kind == "photograph in grey":
        picture = cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)[..., None].repeat(3, axis=2)
    else:
        place = (picture.shape[1] // 20, picture.shape[0] * 9 // 10)
        cv2.putText(picture, "(c) 2027", place, cv2.FONT_HERSHEY_SIMPLEX, 0.7, (255, 255, 255), 2, cv2.LINE_AA)
    return Case(kind, [str(master), write_jpeg(folder / "copy.jpg", picture, quality)], [str(master)])


PLAIN_VIDEOS = tuple(plain_encodings(np.random.default_rng(0)))
PLAIN = (*PLAIN_VIDEOS, "photograph saved again")
_EDITS = ("a shot replaced", "a span from another time")
_DEGRADED_PHOTOGRAPHS = ("photograph enlarged", "photograph in grey", "photograph captioned")
LOSSY = (
    *degraded_encodings(np.random.default_rng(0), 25),
    *_EDITS,
    "damaged",
    "in another's corner",
    "burst",
    *_DEGRADED_PHOTOGRAPHS,
)


def make_case(kind, folder: Path, source, other, photograph, random):
    """Write a case's files, from a video or a photograph. `other` is footage that no case of its store starts from."""
    folder.mkdir(parents=True)
    if kind.startswith("photograph"):
        return photograph_case(kind, photograph, folder, random)
    if kind == "burst":
        return burst_case(source, folder, random)
    master = write_master(source, folder, random)
    if kind in _EDITS:
        return edited_case(kind, master, other, random)
    if kind == "damaged":
        return damaged_case(master, random)
    if kind == "in another's corner":
        return inset_case(master, other, random)
    with open(master, "rb") as file:
        rate = survey(file)[0].rate
    return encoded_case(kind, master, (plain_encodings(random) | degraded_encodings(random, rate))[kind])
