"""The flags `blurred`, `dark`, `text` and `rigid` on altered clips beside the untouched ones, `shake`, and their cost.

Thresholds were chosen on the part `tuning`. The text needs Debian's fonts-dejavu, fonts-lato and fonts-liberation.
"""

import json
import subprocess
import sys
from collections import defaultdict
from functools import cache, partial
from itertools import islice
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.stats import spearmanr

from benchmarks.common import cpu_seconds, data, decoded, parser_of, scratch, sized, table
from benchmarks.surveillance import write_video
from flobject_scale import open_store
from flobject_scale.cluster.pool import one_thread
from flobject_scale.media import jpeg
from flobject_scale.media.extraction import watching
from flobject_scale.media.extraction.piece import extract_piece
from flobject_scale.media.video.timeline import survey
from flobject_scale.settings import Extract
from flobject_scale.shots.looks import looks_of
from flobject_scale.vision.activity import activity_in
from flobject_scale.vision.camera_path import camera_path
from flobject_scale.vision.picture import grey, resized, scaled

FRAMES = sized(75, 12)  # of a generated clip
RATE = 25
FONTS = ("lato/Lato-Regular", "lato/Lato-Black", "lato/Lato-Italic", "dejavu/DejaVuSerif")
FONTS += ("liberation/LiberationMono-Bold",)
SENTENCES = (
    "I never thought that we would get this far",
    "BREAKING: Storm closes the coast road",
    "Maria Jensen, harbour pilot since 1998",
    "Add two eggs, and stir for 5 minutes",
    "Subscribe for a new video every week!",
)
COLOURS = ("white", "white", "white", "yellow", "cyan", "red", "black")
TUNING_CLIPS = ("people/mm*", "people/[cdio]*", "movies/[cM]*", "movies/bi[gk][be]*", "other/[cr]*", "traffic/ud*")


def at_lines(frame, pixels):
    """Convert pixels at 256 lines to those of a frame."""
    return pixels * min(frame.shape[:2]) / 256


def gaussian(sigma, frames, _):
    return [cv2.GaussianBlur(frame, (0, 0), at_lines(frame, sigma)) for frame in frames]


def exponential(sigma, frames, _):
    """The blur of ffmpeg's `gblur`, whose pointed kernel keeps more detail than a true Gaussian."""
    sigma = at_lines(frames[0], sigma)
    weights = np.exp(-np.abs(np.arange(-round(5 * sigma), round(5 * sigma) + 1)) * np.arccosh(1 + 1 / sigma**2))
    return [cv2.sepFilter2D(frame, -1, weights / weights.sum(), weights / weights.sum()) for frame in frames]


def box(side, frames, _):
    return [cv2.blur(frame, (round(at_lines(frame, side)),) * 2) for frame in frames]


def enlarged(lines, frames, _):
    return [resized(scaled(frame, lines / min(frame.shape[:2])), *frame.shape[1::-1]) for frame in frames]


def smeared(length, frames, random):
    side = round(at_lines(frames[0], length))
    line = np.zeros((side, side), np.float32)
    line[side // 2] = 1
    turn = cv2.getRotationMatrix2D((side // 2, side // 2), random.uniform(0, 180), 1)
    line = cv2.warpAffine(line, turn, (side, side))
    return [cv2.filter2D(frame, -1, line / line.sum()) for frame in frames]


def dimmed(curve, noise, frames, random):
    levels = (255 * curve(np.arange(256) / 255)).clip(0, 255).astype(np.uint8)
    grain = random.normal(0, noise, (3, *frames[0].shape)).round().astype(np.int16)
    return [cv2.add(cv2.LUT(frame, levels), grain[number % 3], dtype=cv2.CV_8U) for number, frame in enumerate(frames)]


@cache
def font(name, pixels):
    path = Path(f"/usr/share/fonts/truetype/{name}.ttf")
    return ImageFont.truetype(path, pixels) if path.exists() else ImageFont.load_default(pixels)


def lettered(size, lines, top, frames, random):
    """Overlay lines of text, whose font's size and first line's place are shares of the height."""
    height, width = frames[0].shape[:2]
    layer = Image.new("RGBA", (width, height))
    draw = ImageDraw.Draw(layer)
    colour = random.choice(COLOURS)
    style = random.choice(["plain", "outline", "box"])
    other = (255, 255, 255) if colour == "black" else (0, 0, 0)
    options = {"font": font(random.choice(FONTS), round(size * height)), "anchor": "ma"}
    for line in range(lines):
        place = (width / 2, (top + 1.3 * size * line) * height)
        text = random.choice(SENTENCES)
        if style == "box":
            draw.rectangle(np.add(draw.textbbox(place, text, **options), (-4, -3, 4, 3)).tolist(), (*other, 160))
        draw.text(place, text, colour, stroke_width=int(style == "outline"), stroke_fill=other, **options)
    colours, opacity = np.array(layer.convert("RGB")), np.array(layer, np.float32)[..., 3] / 255
    return [cv2.blendLinear(colours, frame, opacity, 1 - opacity) for frame in frames]


def over_still(pan, zoom, frames, random, *, whole_pixels=False):
    """Move over the middle frame, by shares of its height and size a second. ffmpeg's filters crop whole pixels."""
    still = frames[len(frames) // 2]
    size = np.array(still.shape[1::-1])
    heading = np.array([(1, 0), (-1, 0), (0.94, 0.34), (-0.94, 0.34)][random.integers(4)])
    times = (np.arange(FRAMES) - FRAMES / 2) / RATE * random.choice([-1, 1])
    travel = np.abs(pan * size[1] * heading) * FRAMES / RATE
    largest = min(1 - travel / size) * 0.98
    moved = []
    for time in times:
        share = largest * (1 + zoom) ** (time - FRAMES / RATE / 2)
        corner = size * (1 - share) / 2 + pan * size[1] * heading * time
        if whole_pixels:
            (left, top), (width, height) = corner.astype(int), (size * share).astype(int)
            moved.append(resized(still[top : top + height, left : left + width], *size))
        else:
            move = np.column_stack([share * np.eye(2), corner])
            moved.append(cv2.warpAffine(still, move, size, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP))
    return moved


# For each flag, its alterations. Lengths are pixels at 256 lines.
ALTERATIONS = {
    "blurred": {
        "Gaussian, sigma 2": partial(gaussian, 2),
        "Gaussian, sigma 5": partial(gaussian, 5),
        "as `gblur`, sigma 3": partial(exponential, 3),
        "box of 9": partial(box, 9),
        "enlarged from 48 lines": partial(enlarged, 48),
        "motion of 15": partial(smeared, 15),
        "sigma 3, under a subtitle": lambda frames, random: lettered(0.06, 1, 0.87, gaussian(3, frames, None), random),
    },
    "dark": {
        "times 0.1": partial(dimmed, lambda level: 0.1 * level, 0),
        "times 0.25": partial(dimmed, lambda level: 0.25 * level, 0),
        "times 0.15, with noise": partial(dimmed, lambda level: 0.15 * level, 4),
        "squared, times 0.35": partial(dimmed, lambda level: 0.35 * level**2, 0),
        "less 0.6": partial(dimmed, lambda level: level - 0.6, 0),
    },
    "text": {
        "a subtitle of 5% of the height": partial(lettered, 0.05, 1, 0.88),
        "two lines of 7%": partial(lettered, 0.07, 2, 0.75),
        "a headline of 15%": partial(lettered, 0.15, 1, 0.3),
        "a screen of 12 lines": partial(lettered, 0.055, 12, 0.06),
    },
    "rigid": {
        "pan of 1% a second": partial(over_still, 0.01, 0),
        "pan of 3%, by whole pixels": partial(over_still, 0.03, 0, whole_pixels=True),
        "pan of 20%": partial(over_still, 0.2, 0),
        "zoom of 1.5% a second": partial(over_still, 0, 0.015),
        "zoom of 4%, by whole pixels": partial(over_still, 0, 0.04, whole_pixels=True),
        "zoom of 15% with a pan of 5%": partial(over_still, 0.05, 0.15),
    },
}
# These do not count toward the totals, and show where the flags stop.
MARGINAL = {
    "blurred": {"as `gblur`, sigma 2": partial(exponential, 2), "Gaussian, sigma 1.5": partial(gaussian, 1.5)},
    "dark": {"times 0.4": partial(dimmed, lambda level: 0.4 * level, 0)},
    "text": {"a line of 3.5%": partial(lettered, 0.035, 1, 0.9), "letters of 30%": partial(lettered, 0.3, 1, 0.3)},
}
# Higher is worse. Each gets the threshold that flags as many untouched clips as the target allows.
BASELINES = {
    "blurred": lambda luma: -cv2.Laplacian(luma, cv2.CV_32F).var(),
    "dark": lambda luma: -luma.mean(),
    "text": lambda luma: cv2.Canny(luma, 200, 400).mean(),
}


def opening(video, count=FRAMES):
    """A video's first frames, at 480 lines or fewer, with even sides."""
    frames = (scaled(frame, min(480 / len(frame), 1)) for frame in islice(decoded(video), count))
    return [np.ascontiguousarray(frame[: len(frame) // 2 * 2, : frame.shape[1] // 2 * 2]) for frame in frames]


def shots_by_video(folder, videos):
    """Run `extract` and `shots`, with their defaults, and return each video's shots."""
    command = [sys.executable, "-m", "flobject_scale"]
    store = f"--store={folder / 'store'}"
    subprocess.run([*command, "extract", *videos, store, "--workers=0"], check=True, capture_output=True)
    listing = subprocess.run([*command, "shots", store, "--json"], check=True, capture_output=True)
    shots = defaultdict(list)
    for shot in map(json.loads, listing.stdout.splitlines()):
        shots[Path(shot["source"])].append(shot)
    return shots


def has_flag(shots, flag):
    """Whether the shots with a flag make up over half of a video."""
    return (
        np.average([flag in shot["flags"] for shot in shots], weights=[shot["end"] - shot["start"] for shot in shots])
        > 0.5
    )


def altered_clips(folder, sources):
    """The paths of the altered clips, by flag and alteration."""
    clips = defaultdict(list)
    for number, source in enumerate(sources):
        random = np.random.default_rng(number)
        frames = opening(source)
        for flag, alterations in ALTERATIONS.items():
            for name, alter in (alterations | MARGINAL.get(flag, {})).items():
                path = folder / f"{source.stem} {flag} {name}.mp4"
                # A flag of single frames needs only a few stored ones.
                clips[flag, name].append(write_video(path, alter(frames[:30], random), RATE))
    return clips


def flags(folder, sources):
    clips = altered_clips(folder, sources)
    shots = shots_by_video(folder, [*sources, folder])
    lumas = defaultdict(list)
    for frame in open_store(folder / "store").dataset("frames", columns=["source", "image"]).to_arrow().to_pylist():
        lumas[Path(frame["source"])].append(grey(jpeg.decode(frame["image"])))

    rows = []
    for flag, alterations in ALTERATIONS.items():
        groups = {name: paths for (of, name), paths in clips.items() if of == flag}
        groups["all but the marginal"] = [path for name in alterations for path in groups[name]]
        groups["untouched"] = sources
        measure = BASELINES.get(flag, lambda _: 0)
        scores = {path: np.mean([*map(measure, lumas[path])] or np.inf) for group in groups.values() for path in group}
        limit = np.quantile([scores[source] for source in sources], 0.97, method="higher")
        for name, paths in groups.items():
            baseline = sum(scores[path] > limit for path in paths) if flag in BASELINES else ""
            rows.append([flag, name, len(paths), sum(has_flag(shots[path], flag) for path in paths), baseline])
    table(["flag", "clips", "count", "flagged", "by the baseline"], rows)

    darkened = [path for (flag, _), paths in clips.items() if flag == "dark" for path in paths]
    print(f"\n{sum(has_flag(shots[path], 'blurred') for path in darkened)} of {len(darkened)} darkened are `blurred`")
    for source in sources:
        for shot in shots[source]:
            if ALTERATIONS.keys() & shot["flags"]:
                print("an untouched shot with a flag:", source.name, shot["start"], shot["end"], *shot["flags"])


def held_out(folder):
    flags(
        folder,
        [*sorted(data("msvd/videos").iterdir()), *sorted(data("davis-train/videos").iterdir())][: sized(None, 1)],
    )


def tuning(folder):
    sources = [path for pattern in TUNING_CLIPS for path in sorted(data("clips").glob(pattern))]
    flags(folder, [*sources, *sorted(data("motion-masks/videos").glob("davis-[bd]*"))][: sized(None, 1)])


def shaken(frames, pixels, pan, random):
    """Jitter by so many pixels at 240 lines (root mean square), at 2 to 6 Hz, and pan by `pan` pixels a frame."""
    height, width = frames[0].shape[:2]
    times = np.arange(len(frames))[:, None, None] / RATE
    jitter = np.sin(2 * np.pi * (random.uniform(2, 6, (2, 4)) * times + random.random((2, 4)))).sum(axis=2) / 2
    shifts = (pixels * jitter + np.outer(np.arange(len(frames)), (pan, 0))) * height / 240
    for frame, shift in zip(frames, shifts, strict=True):
        yield cv2.warpAffine(frame, np.column_stack([np.eye(2), shift]), (width, height), borderMode=cv2.BORDER_WRAP)


def shake(folder):
    """Generated shake over fixed cameras, beside `camera_motion`, and then real cameras."""
    random = np.random.default_rng(0)
    patterns = ("motion-masks/videos/sbi-*", "clips/people/lrs-*", "clips/people/o*", "clips/traffic/sobral*")
    fixed = [path for pattern in patterns for path in sorted(data("").glob(pattern))][: sized(None, 1)]
    clips = defaultdict(list)
    for source in fixed:
        frames = opening(source, sized(50, 25))
        for pixels, pan in ((0, 0), (0, 2), (0, 8), (0.5, 0), (1, 2), (2, 0), (4, 2), (8, 0)):
            path = folder / f"{source.stem} {pixels} {pan}.mp4"
            clips[pixels, pan].append(write_video(path, shaken(frames, pixels, pan, random), RATE))
    patterns = ("motion-masks/videos/[cd]*", "clips/other/[cr]*", "clips/traffic/ud*", "mot/MOT*.mp4")
    real = [*fixed, *(path for pattern in patterns for path in sorted(data("").glob(pattern)))]
    shots = shots_by_video(folder, [*real, folder])

    def measured(paths, name="shake"):
        return [max(shots[path], key=lambda shot: shot["end"] - shot["start"])[name] for path in paths]

    rows = [[*key, *np.quantile(measured(paths), (0, 0.5, 1))] for key, paths in clips.items()]
    table(["jitter", "pan", "least `shake`", "median", "most"], rows)
    true = [pixels for (pixels, _), paths in clips.items() for _ in paths]
    every = [path for paths in clips.values() for path in paths]
    rows = [[name, spearmanr(true, measured(every, name)).statistic] for name in ("shake", "camera_motion")]
    table(["column", "rank correlation with the jitter"], rows)
    table(
        ["real video", "`shake`"],
        sorted(zip((path.stem for path in real), measured(real), strict=True), key=lambda row: row[1]),
    )


def path_seconds(pictures, step_seconds, path):
    """What a shot's camera path costs, with the further pictures that are then registered."""
    with_path, without = (cpu_seconds(partial(activity_in, pictures, step_seconds, each), 15) for each in (path, None))
    return with_path - without + cpu_seconds(partial(camera_path, pictures, np.arange(len(pictures))), 15)


def cost(_):
    """The camera's path as a share of extraction, and the milliseconds of a stored frame's look."""
    one_thread()
    rows = []
    for name in ("movies/bigbuckbunny.mp4", "movies/bikes.mp4", "people/mmaction-basketball.mp4"):
        with data(f"clips/{name}").open("rb") as file:
            extract = partial(extract_piece, file, survey(file)[0], Extract())
            with mock.patch.object(watching, "activity_in", wraps=activity_in) as spy:
                frames = [row | {"frame_id": "", "motion": None} for row in extract().rows]
            share = sum(path_seconds(*call.args) for call in spy.mock_calls) / cpu_seconds(extract, 3)
            rows.append([name, 100 * share, 1000 * cpu_seconds(partial(looks_of, frames, name), 5) / len(frames)])
    table(["video", "the path, % of extraction", "ms a look"], rows)


PARTS = {"held-out": held_out, "tuning": tuning, "shake": shake, "cost": cost}


def main():
    for part in parser_of(__doc__, PARTS).parse_args().parts:
        with scratch() as folder:
            PARTS[part](folder)


if __name__ == "__main__":
    main()
