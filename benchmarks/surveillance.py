"""Long films of a fixed camera, made from a photograph, in which a few things pass at known times."""

from fractions import Fraction
from typing import NamedTuple

import av
import cv2
import numpy as np

from benchmarks.common import data

WIDTH, HEIGHT, RATE = 640, 360, 15
NUISANCES = ("noise", "rain", "light", "shake", "clock")
_BORDER = 16  # pixels of scene outside the picture, for shake to bring in
# The height in pixels and the speed in pixels a second of each thing that passes.
_THINGS = ((100, 500), (60, 150), (40, 25), (24, 60), (16, 12), (10, 40))
_LONGEST_PASS = 8  # seconds


class Pass(NamedTuple):
    """One thing that moves in a straight line."""

    start: float
    end: float
    origin: np.ndarray
    velocity: np.ndarray
    picture: np.ndarray
    mask: np.ndarray


def passes_of(random, seconds):
    """Objects cut out of ECSSD, with one in each equal share of the film."""
    photographs = sorted(data("ecssd/images").iterdir())
    share = seconds / len(_THINGS)
    passes = []
    for number, (height, speed) in enumerate(random.permutation(_THINGS)):
        path = photographs[random.integers(len(photographs))]
        mask = cv2.imread(str(data("ecssd/masks") / f"{path.stem}.png"), cv2.IMREAD_GRAYSCALE)
        x, y, across, down = cv2.boundingRect(mask)
        size = min(max(round(height * across / down), height // 2), 2 * height), height
        picture, mask = (
            cv2.resize(plane[y : y + down, x : x + across], size, interpolation=cv2.INTER_AREA)
            for plane in (cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), mask)
        )
        duration = min(_LONGEST_PASS, share / 2, (WIDTH - size[0]) / speed)
        velocity = np.array([random.choice([-1, 1]) * speed, random.uniform(-0.08, 0.08) * speed])
        left = random.uniform(0, WIDTH - size[0] - speed * duration + 1e-6) + speed * duration * (velocity[0] < 0)
        origin = np.array([left, random.uniform(60, HEIGHT - height - 50)])
        start = share * (number + random.uniform(0.15, 0.4))
        passes.append(Pass(start, start + duration, origin, velocity, picture, mask))
    return passes


def write_film(path, photograph, seed, seconds, nuisances):
    """Write a film with some of the `NUISANCES`. Return the start and end of each pass."""
    random = np.random.default_rng(seed)
    passes = passes_of(random, seconds)
    size = WIDTH + 2 * _BORDER, HEIGHT + 2 * _BORDER
    scene = cv2.resize(cv2.imread(str(photograph), cv2.IMREAD_COLOR_RGB), size)
    noise = random.normal(0, 8 if "noise" in nuisances else 1.5, (4 * HEIGHT, WIDTH, 1)).repeat(3, 2).astype(np.int8)
    clouds = cv2.resize(random.uniform(165, 255, (3, 40)), (14 * size[0], size[1]), interpolation=cv2.INTER_CUBIC)
    clouds = clouds.clip(0, 255).astype(np.uint8)[..., None].repeat(3, 2)
    switches = random.uniform(0, seconds, 4)
    has_hundredths = seed % 2

    def frame_at(time):
        picture = scene.copy()
        for thing in passes:
            if thing.start <= time < thing.end:
                _paste(picture, thing, _BORDER + thing.origin + thing.velocity * (time - thing.start))
        if "light" in nuisances:  # the shadows of clouds, a slow swell, and lamps that go on and off
            left = round(50 * time) % (clouds.shape[1] - size[0])
            gain = (1 + 0.25 * np.sin(time / 3)) * (0.7 if np.sum(switches < time) % 2 else 1)
            picture = cv2.multiply(picture, clouds[:, left : left + size[0]], scale=gain / 255)
        if "shake" in nuisances:  # in gusts
            strength = max(np.sin(time / 2.5) + 0.5, 0)
            move = cv2.getRotationMatrix2D((size[0] / 2, size[1] / 2), strength * random.normal(0, 0.15), 1)
            move[:, 2] += strength * random.normal(0, 2, 2) - _BORDER
            picture = cv2.warpAffine(picture, move, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)
        else:
            picture = picture[_BORDER:-_BORDER, _BORDER:-_BORDER].copy()
        if "rain" in nuisances:
            picture = _rained_on(picture, random, drops=round(150 + 140 * np.sin(time / 7)))
        top = random.integers(3 * HEIGHT)
        picture = cv2.add(picture, noise[top : top + HEIGHT], dtype=cv2.CV_8U)
        if "clock" in nuisances:
            text = f"2024-05-17 14:{int(time // 60):02}:{int(time % 60):02}"
            text += f".{int(100 * time % 100):02}" if has_hundredths else ""
            cv2.putText(picture, text, (12, HEIGHT - 14 if seed % 3 else 30), 0, 0.8, (255,) * 3, 2, cv2.LINE_AA)
        return picture

    write_video(path, (frame_at(number / RATE) for number in range(round(seconds * RATE))))
    return [(thing.start, thing.end) for thing in passes]


def write_video(path, pictures, rate=RATE):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=rate, options={"preset": "superfast", "crf": "26", "g": "60"})
        stream.thread_count = 1
        for number, picture in enumerate(pictures):
            if not number:
                stream.height, stream.width = picture.shape[:2]
            frame = av.VideoFrame.from_ndarray(cv2.cvtColor(picture, cv2.COLOR_RGB2YUV_I420), "yuv420p")
            frame.pts, frame.time_base = number, Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def _paste(picture, thing, position):
    """Draw a thing at a position that need not be a whole pixel."""
    (left, top), fraction = np.divmod(position, 1)
    left, top = int(left), int(top)
    height, width = thing.mask.shape
    region = picture[top : top + height + 1, left : left + width + 1]
    move = np.column_stack([np.eye(2), fraction])
    colours = cv2.warpAffine(thing.picture, move, region.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)
    alpha = cv2.warpAffine(thing.mask, move, region.shape[1::-1])[..., None] / 255
    region[:] = region * (1 - alpha) + colours * alpha


def _rained_on(picture, random, drops):
    """Add bright slanting streaks, which are elsewhere in each frame."""
    starts = random.uniform((0, -20), (WIDTH, HEIGHT), (drops, 2))
    ends = starts + random.uniform(8, 30, (drops, 1)) * (0.2, 1)
    streaks = cv2.polylines(picture.copy(), np.stack([starts, ends], 1).astype(np.int32), False, (235,) * 3, 1)
    return cv2.addWeighted(picture, 0.45, streaks, 0.55, 0)
